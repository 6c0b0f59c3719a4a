// The gated delta rule and its convolution. Each node takes one plain step from its parent's state, in working
// memory, and a commit takes the accepted steps again. So a token gets the same bits in any chain or tree.
#pragma once
#include "rowwise.h"

struct DeltaShape {
  int64_t rows, layers, nodes, key_heads, heads, key_dim, dim, lags;

  // Parts 0, 1 and 2 are q, k and v.
  int64_t heads_of(int part) const { return part < 2 ? key_heads : heads; }
  int64_t dim_of(int part) const { return part < 2 ? key_dim : dim; }
  int64_t at(int part, int64_t row, int64_t node, int64_t head) const {
    return ((row * nodes + node) * heads_of(part) + head) * dim_of(part);
  }
  int64_t recent_at(int part, int64_t row, int64_t head) const {
    return (row * heads_of(part) + head) * lags * dim_of(part);
  }
};

inline float decay_of(float log_decay) { return log_decay < -60.f ? 0 : std::exp(log_decay); }  // no denormals

INLINE Vec stepped(Vec state, float decay, float key, Vec update) { return fused(splat(key), update, state * decay); }

struct DeltaRule : DeltaShape {
  int64_t layer;                        // the one that steps, of those in the cache
  const int32_t *count, *parents;       // [rows]; [rows, nodes], with -1 for the root
  const float *inputs[3], *recent[3];   // [rows, nodes, heads, dim]; [rows, layers, heads, lags, dim]
  const float* taps[3];                 // [heads, dim, lags + 1]
  const float *a, *b, *log_rate, *bias;  // two of [rows, nodes, heads], two of [heads]
  const float* state;                   // [rows, layers, heads, key_dim, dim]
  float *out, *keys, *updates, *log_decays;

  void run(Team& team) const {
    team.run(rows * key_heads, [&](int64_t task) { run_key_head(task / key_heads, task % key_heads); });
  }

 private:
  int64_t live(int64_t row) const { return std::clamp<int64_t>(count[row], 0, nodes); }
  int64_t cache_row(int64_t row) const { return row * layers + layer; }

  // One head of every live node, as [nodes, dim].
  void convolve(int part, int64_t row, int64_t head, float* to) const {
    const int64_t size = dim_of(part);
    float* by_lag = scratch<float, 5>((lags + 1) * size);
    for (int64_t i = 0; i < size; i++)
      for (int64_t lag = 0; lag <= lags; lag++)
        by_lag[lag * size + i] = taps[part][(head * size + i) * (lags + 1) + lags - lag];
    for (int64_t n = 0; n < live(row); n++, to += size) {
      std::fill_n(to, size, 0.f);
      for (int64_t lag = 0, place = n; lag <= lags; lag++) {  // places below 0 are in the cache
        const float* x = place >= 0 ? inputs[part] + at(part, row, place, head)
                                    : recent[part] + recent_at(part, cache_row(row), head) + (lags + place) * size;
        for (int64_t i = 0; i < size; i++) to[i] += x[i] * by_lag[lag * size + i];
        place = place >= 0 ? parents[row * nodes + place] : place - 1;
      }
      activate(kSilu, to, nullptr, false, to, size);
      if (part == 2) continue;
      Vec squares = {};
      for (int64_t i = 0; i < size; i += kLanes) squares += load(to + i, size - i) * load(to + i, size - i);
      const float factor = 1 / std::sqrt((total(squares) + 1e-6f) * (part == 0 ? size : 1));
      for (int64_t i = 0; i < size; i++) to[i] *= factor;
    }
  }

  void run_key_head(int64_t row, int64_t key_head) const {
    const int64_t size = live(row), sharing = heads / key_heads, area = key_dim * dim;
    float *q = scratch<float, 6>(nodes * (2 * key_dim + dim)), *k = q + nodes * key_dim, *v = k + nodes * key_dim;
    convolve(0, row, key_head, q), convolve(1, row, key_head, k);
    std::fill(k + size * key_dim, v, 0.f);
    for (int64_t n = 0; n < nodes; n++) std::copy_n(k + n * key_dim, key_dim, keys + at(1, row, n, key_head));

    // A last child steps in its parent's memory, so a chain needs one working state.
    const int32_t* parent = parents + row * nodes;
    int64_t *last_child = scratch<int64_t, 5>(2 * nodes), *memory = last_child + nodes, used = 0;
    for (int64_t n = 0; n < size; n++)
      if (parent[n] >= 0) last_child[parent[n]] = n;
    for (int64_t n = 0; n < size; n++)
      memory[n] = parent[n] >= 0 && last_child[parent[n]] == n ? memory[parent[n]] : used++;
    float* working = scratch<float, 7>(used * area);

    for (int64_t head = key_head * sharing; head < (key_head + 1) * sharing; head++) {
      convolve(2, row, head, v);
      for (int64_t n = 0; n < nodes; n++) {
        const int64_t gate = (row * nodes + n) * heads + head;
        float *output = out + gate * dim, *update = updates + gate * dim;
        if (n >= size) {
          std::fill_n(output, dim, 0.f), std::fill_n(update, dim, 0.f), log_decays[gate] = 0;
          continue;
        }
        const float time = a[gate] + bias[head];
        log_decays[gate] = -std::exp(log_rate[head]) * (time > 20 ? time : std::log1p(std::exp(time)));
        const float* before =
            parent[n] < 0 ? state + (cache_row(row) * heads + head) * area : working + memory[parent[n]] * area;
        const Step step{q + n * key_dim, k + n * key_dim, v + n * dim, before, working + memory[n] * area, update,
                        output, decay_of(log_decays[gate]), 1 / (1 + std::exp(-b[gate]))};
        for (int64_t d = 0; d < dim; d += 4 * kLanes) dim - d >= 4 * kLanes ? take<true>(step, d) : take<false>(step, d);
      }
    }
  }

  struct Step {
    const float *q, *k, *v, *before;
    float *after, *update, *output, decay, strength;
  };

  // Four vectors of the state's columns, from column d. Columns do not meet.
  template <bool Whole> void take(const Step step, int64_t d) const {
    const int64_t height = key_dim, stride = dim;
    auto room = [&](int c) { return Whole ? kLanes : stride - d - c * kLanes; };
    Vec update[4] = {}, output[4] = {};
    for (int64_t i = 0, at = d; i < height; i++, at += stride)
      UNROLL for (int c = 0; c < 4; c++)
        update[c] = fused(splat(step.k[i]), load(step.before + at + c * kLanes, room(c)), update[c]);
    UNROLL for (int c = 0; c < 4; c++) {
      update[c] = (load(step.v + d + c * kLanes, room(c)) - update[c] * step.decay) * step.strength;
      store(step.update + d + c * kLanes, update[c], room(c));
    }
    for (int64_t i = 0, at = d; i < height; i++, at += stride) {
      const float key = step.k[i], query = step.q[i];
      UNROLL for (int c = 0; c < 4; c++) {
        const Vec next = stepped(load(step.before + at + c * kLanes, room(c)), step.decay, key, update[c]);
        store(step.after + at + c * kLanes, next, room(c));
        output[c] = fused(splat(query), next, output[c]);
      }
    }
    UNROLL for (int c = 0; c < 4; c++) store(step.output + d + c * kLanes, output[c], room(c));
  }
};

// It commits every layer. Each row of each layer is a `row` below, and takes the path of its row of the batch.
struct DeltaCommit : DeltaShape {
  float *recent[3], *state;
  const float *inputs[3], *keys, *updates, *log_decays;
  const int32_t *path, *count;  // [rows, length]; [rows]
  int64_t length;

  void run(Team& team) const {
    team.run(rows * layers * heads, [&](int64_t task) {
      const int64_t row = task / heads, head = task % heads, sharing = heads / key_heads;
      const int64_t size = std::clamp<int64_t>(count[row / layers], 0, length), width = dim;
      for (int part = head % sharing ? 2 : 0; part < 3; part++) shift(part, row, part < 2 ? head / sharing : head, size);
      for (int64_t n = 0; n < size; n++) {
        const int64_t gate = (row * nodes + node(row, n)) * heads + head;
        const float *k = keys + at(1, row, node(row, n), head / sharing), *update = updates + gate * dim;
        const float decay = decay_of(log_decays[gate]);
        for (int64_t i = 0; i < key_dim; i++) {
          float *line = state + (task * key_dim + i) * width, key = k[i];
          for (int64_t d = 0; d < width; d += kLanes)
            store(line + d, stepped(load(line + d, width - d), decay, key, load(update + d, width - d)), width - d);
        }
      }
    });
  }

 private:
  int64_t node(int64_t row, int64_t n) const {
    return std::clamp<int64_t>(path[row / layers * length + n], 0, nodes - 1);
  }

  void shift(int part, int64_t row, int64_t head, int64_t by) const {
    float* kept = recent[part] + recent_at(part, row, head);
    const int64_t size = dim_of(part);
    for (int64_t i = 0, from = by; by && i < lags; i++, from++)
      std::copy_n(from < lags ? kept + from * size : inputs[part] + at(part, row, node(row, from - lags), head), size,
                  kept + i * size);
  }
};
