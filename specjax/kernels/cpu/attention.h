// Rotary embedding, the cache write and causal attention, over the live slots of the cache only.
#pragma once
#include <cmath>

#include "linear.h"

constexpr int kQueries = kRows * kVectors / 4;  // each needs four accumulators in `mix`

// Where the first element of a slot's key lies among its head's.
template <class T> int64_t key_at(int64_t slot, int64_t dim) {
  return slot / kPanel * kPanel * dim + slot % kPanel * kParts<T>;
}

// Moves the entry of slot `from` to slot `to`, in one head.
template <class T> void move_slot(T* keys, T* values, int64_t dim, int64_t from, int64_t to) {
  for (int64_t i = 0; i < dim; i += kParts<T>)
    std::memcpy(keys + key_at<T>(to, dim) + i * kPanel, keys + key_at<T>(from, dim) + i * kPanel, 4);
  std::copy_n(values + from * dim, dim, values + to * dim);
}

template <class T> struct Attention {
  const float *queries, *new_keys, *new_values;  // [rows, nodes, heads or kv_heads, dim]; null stores nothing
  const float *cos, *sin;                        // [rows, nodes, half], or null for no rotation
  const int32_t *start, *count;                  // [rows]: the first node's slot; how many nodes are live
  T *keys, *values;                              // [rows, layers, kv_heads, slots, dim]; a head's keys are in panels
  float* out;                                    // like queries
  const int32_t* base;                           // [rows]: a tree's first slot
  const bool* ancestor_mask;                     // [rows, nodes, region]: its slots on the way to each node
  const float* sinks;                            // [heads], or null
  int64_t layers, layer;                         // in the cache, and the one that attends
  int64_t rows, nodes, heads, kv_heads, slots, dim, half, window, region;  // a chain has no region
  float scale;
  bool wraps, from_base;  // the cache is a ring; every node's window ends at `base`

  void run(Team& team) const {
    const int64_t groups = ceil_div(nodes * (heads / kv_heads), kQueries);
    std::fill_n(out, rows * nodes * heads * dim, 0.f);
    team.run(rows * kv_heads, [&](int64_t head) {
      if (new_keys) write(head / kv_heads, head % kv_heads);
      if (groups == 1) attend(head / kv_heads, head % kv_heads, 0);
    });
    if (groups > 1)
      team.run(rows * kv_heads * groups, [&](int64_t task) {
        attend(task / groups / kv_heads, task / groups % kv_heads, task % groups * kQueries);
      });
  }

 private:
  int64_t live(int64_t row) const {
    return start[row] < 0 ? 0 : std::min<int64_t>({count[row], nodes, wraps ? nodes : slots - start[row]});
  }

  int64_t head_at(int64_t row, int64_t kv_head) const {
    return ((row * layers + layer) * kv_heads + kv_head) * slots * dim;
  }

  int64_t oldest(int64_t end) const { return window ? std::max<int64_t>(0, end - window) : 0; }

  const float* rotated(const float* head, int64_t node) const {
    if (!cos) return head;
    const float *c = cos + node * half, *s = sin + node * half;
    float* turned = scratch<float, 2>(dim);
    for (int64_t i = 0; i < half; i++) turned[i] = head[i] * c[i] - head[half + i] * s[i];
    for (int64_t i = 0; i < half; i++) turned[half + i] = head[half + i] * c[i] + head[i] * s[i];
    std::copy(head + 2 * half, head + dim, turned + 2 * half);
    return turned;
  }

  void write(int64_t row, int64_t kv_head) const {
    for (int64_t n = 0; n < live(row); n++) {
      const int64_t node = row * nodes + n, from = (node * kv_heads + kv_head) * dim;
      const int64_t head = head_at(row, kv_head), slot = (start[row] + n) % slots;
      const float* key = rotated(new_keys + from, node);
      T* column = keys + head + key_at<T>(slot, dim);
      for (int64_t i = 0; i < dim; i++) column[(i - i % kParts<T>) * kPanel + i % kParts<T>] = narrow<T>(key[i]);
      for (int64_t i = 0; i < dim; i++) values[head + slot * dim + i] = narrow<T>(new_values[from + i]);
    }
  }

  // Up to kQueries of the queries that share a key-value head, in node order from `first`.
  void attend(int64_t row, int64_t kv_head, int64_t first) const {
    const int64_t sharing = heads / kv_heads, size = std::min<int64_t>(kQueries, live(row) * sharing - first);
    if (size <= 0) return;
    auto end_of = [&](int r) { return start[row] + (first + r) / sharing + 1; };
    const int64_t begin = oldest(region ? base[row] : end_of(0)) / kPanel * kPanel;
    const int64_t span = (region ? start[row] + live(row) : end_of(size - 1)) - begin;
    const int64_t head = head_at(row, kv_head);

    uint32_t* packed = scratch<uint32_t, 3>(size * packed_size<T>(dim));
    float* memory = scratch<float, 3>(size * (span + kLanes));
    float *weights[kQueries], *results[kQueries], sums[kQueries];
    for (int r = 0; r < size; r++) {
      const int64_t node = row * nodes + (first + r) / sharing;
      const int64_t at = (node * heads + kv_head * sharing + (first + r) % sharing) * dim;
      pack<T>(rotated(queries + at, node), dim, packed + r, size);
      weights[r] = memory + r * (span + kLanes);
      results[r] = out + at;
    }
    with_rows<kQueries>(size, [&](auto R) {
      for (int64_t slot = 0, place = begin % slots; slot < span; slot += kPanel, place += kPanel) {
        if (place == slots) place = 0;
        const int64_t at = head + place * dim;
        tile<T, R(), 1, false>(packed, keys + at, dim, weights, slot, span, reinterpret_cast<const char*>(values + at), 64);
      }
    });
    for (int r = 0; r < size; r++) {
      // A node's ancestors are moved to the places that a chain would give them, so that sums come out alike.
      float* scores = weights[r] - begin;
      const int64_t root = region ? base[row] : end_of(r), reach = std::min(region, begin + span - root);
      const bool* is_seen = ancestor_mask + (row * nodes + (first + r) / sharing) * region;
      int64_t end = root, window_end = root;
      for (int64_t i = 0; i < reach; i++) {
        if (is_seen[i]) scores[end++] = scores[root + i];
        if (root + i < end_of(r) && !from_base) window_end = end;
      }
      const float* sink = sinks ? sinks + kv_head * sharing + (first + r) % sharing : nullptr;
      sums[r] = exponentiate(scores + oldest(window_end), end - oldest(window_end), sink);
      std::fill(weights[r], scores + oldest(window_end), 0.f);
      std::fill(scores + end, weights[r] + span, 0.f);
      for (int64_t i = reach - 1; i >= 0; i--)
        if (is_seen[i]) scores[root + i] = std::exchange(scores[--end], 0.f);
    }
    with_rows<kQueries>(size, [&](auto R) {
      for (int64_t d = 0; d < dim; d += 4 * kLanes) {
        if (dim - d >= 4 * kLanes) mix<R(), true>(values + head, begin % slots, span, d, weights, sums, results);
        else mix<R(), false>(values + head, begin % slots, span, d, weights, sums, results);
      }
    });
  }

  // Softmax's numerators in place, with up to a vector of padding after them; returns its denominator.
  float exponentiate(float* scores, int64_t length, const float* sink) const {
    if (length == 0) return 1;
    std::fill_n(scores + length, kLanes, -INFINITY);
    Vec peaks = splat(-INFINITY), sum = {};
    for (int64_t i = 0; i < length; i += kLanes) peaks = load(scores + i) > peaks ? load(scores + i) : peaks;
    float peak = peaks[0];
    for (int lane = 1; lane < kLanes; lane++) peak = std::max(peak, peaks[lane]);
    for (int64_t i = 0; i < length; i += kLanes) {
      Vec exponent = (load(scores + i) - peak) * scale;
      Vec weight = exponent < -60.f ? Vec{} : exponential(exponent);  // zero, or slow denormals follow
      store(scores + i, weight);
      sum += weight;
    }
    return total(sum) + (sink ? std::exp(*sink - peak * scale) : 0);
  }

  // Four vectors of each weighted mean, from dimension d. Slots add in order, and a hidden one adds zero.
  template <int R, bool Whole>
  void mix(const T* from, int64_t place, int64_t span, int64_t d, float* const* weights, const float* sums,
           float* const* results) const {
    Vec sum[R][4] = {};
    for (int64_t slot = 0; slot < span; slot++, place++) {
      if (place == slots) place = 0;
      UNROLL for (int c = 0; c < 4; c++) {
        const int64_t at = d + c / kParts<T> * kStep<T>;
        Vec value = widen<T>(load(from + place * dim + at, Whole ? kStep<T> : dim - at), c % kParts<T>);
        UNROLL for (int r = 0; r < R; r++) sum[r][c] = fused(splat(weights[r][slot]), value, sum[r][c]);
      }
    }
    float means[R][4][kLanes];
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int c = 0; c < 4; c++) store(means[r][c], sum[r][c] / sums[r]);
    for (int r = 0; r < R; r++)
      for (int i = 0; i < std::min<int64_t>(4 * kLanes, dim - d); i++)
        results[r][d + i] = means[r][i / kStep<T> * kParts<T> + i % kParts<T>][i % kStep<T> / kParts<T>];
  }
};
