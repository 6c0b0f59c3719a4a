// A mixture of experts that reads only the chosen ones, each once. A token's sums run in one order in any batch.
#pragma once
#include "rowwise.h"

// The `top` highest logits, earlier ones first in a tie, and their shares of a softmax.
inline void route(const float* logits, int64_t experts, int64_t top, bool renormalise, int32_t* chosen, float* shares) {
  char* taken = scratch<char>(experts);
  std::fill_n(taken, experts, 0);
  for (int64_t i = 0; i < top; i++) {
    int64_t best = -1;
    for (int64_t e = 0; e < experts; e++)
      if (!taken[e] && (best < 0 || logits[e] > logits[best])) best = e;
    taken[best] = 1, chosen[i] = best;
  }
  float sum = 0;
  for (int64_t e = 0; e < experts; e++)
    if (taken[e] || !renormalise) sum += std::exp(logits[e] - logits[chosen[0]]);
  for (int64_t i = 0; i < top; i++) shares[i] = std::exp(logits[chosen[i]] - logits[chosen[0]]) / sum;
}

struct Mixture {
  Format formats[3];
  const float* x;          // [rows, hidden]
  const int32_t* chosen;   // [rows, top]
  const float* shares;     // [rows, top]
  const bool* live;        // [rows]
  const void* weights[3];  // gate, up and down: each expert's panels in turn
  const float* biases[3];  // [experts, outputs], or null
  float* out;              // like x
  int64_t rows, top, experts, hidden, inner;
  Activation activation;

  void run(Team& team) const {
    // A pair is a row and one of its choices.
    const int64_t pairs = rows * top;
    int64_t *sorted = scratch<int64_t, 4>(2 * pairs), *sources = sorted + pairs, count = 0;
    for (int64_t pair = 0; pair < pairs; pair++)
      if (is_wanted(pair)) sorted[count++] = pair;
    std::sort(sorted, sorted + count, [&](int64_t a, int64_t b) { return std::pair(chosen[a], a) < std::pair(chosen[b], b); });
    std::vector<Batch> batches;
    for (int64_t i = 0; i < count; i++) {
      if (i == 0 || chosen[sorted[i]] != chosen[sorted[i - 1]]) batches.push_back({sources + i, sorted + i, 0});
      sources[i] = sorted[i] / top, batches.back().count++;
    }
    float* const gates = scratch<float, 4>(pairs * (2 * inner + hidden));
    float* const results[3] = {gates, gates + pairs * inner, gates + 2 * pairs * inner};

    auto through = [&](const float* input, int64_t width, int64_t columns, std::initializer_list<int> matrices) {
      std::vector<Matmul> matmuls;
      for (const Batch& batch : batches)
        for (int m : matrices) {
          const int64_t bytes = ceil_div(columns, kPanel) * formats[m].lines * kLine;
          const char* panels = static_cast<const char*>(weights[m]) + chosen[batch.to[0]] * bytes;
          matmuls.push_back({&formats[m], panels, results[m], columns, &batch});
        }
      multiply(team, input, width, batches, matmuls);
    };
    auto biased = [&](int m, int64_t pair, int64_t columns) {
      float* result = results[m] + pair * columns;
      for (int64_t i = 0; biases[m] && i < columns; i++) result[i] += biases[m][chosen[pair] * columns + i];
      return result;
    };

    through(x, hidden, inner, {0, 1});
    each_row(team, count, inner, [&](int64_t i) {
      float* gate = biased(0, sorted[i], inner);
      activate(activation, gate, biased(1, sorted[i], inner), false, gate, inner);
    });
    for (Batch& batch : batches) batch.from = batch.to;
    through(gates, inner, hidden, {2});
    each_row(team, rows, top * hidden, [&](int64_t row) {
      float* sum = out + row * hidden;
      std::fill_n(sum, hidden, 0.f);
      for (int64_t pair = row * top; pair < (row + 1) * top; pair++) {
        if (!is_wanted(pair)) continue;
        const float *result = biased(2, pair, hidden), share = shares[pair];
        for (int64_t i = 0; i < hidden; i++) sum[i] += share * result[i];
      }
    });
  }

 private:
  bool is_wanted(int64_t pair) const { return live[pair / top] && chosen[pair] >= 0 && chosen[pair] < experts; }
};
