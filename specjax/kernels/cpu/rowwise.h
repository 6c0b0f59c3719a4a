// Normalisation and activations. XLA may order their arithmetic by the shape of the batch; these never do.
#pragma once
#include <cmath>

#include "linear.h"

// Calls f(row) for every row, on several threads only when there is enough work to share.
template <class F> void each_row(Team& team, int64_t rows, int64_t width, const F& f) {
  const int64_t batch = ceil_div(16384, width);
  team.run(ceil_div(rows, batch), [&](int64_t task) {
    for (int64_t row = task * batch; row < std::min(rows, (task + 1) * batch); row++) f(row);
  });
}

// RMS normalisation, or layer normalisation when there is a bias.
inline void normalise(const float* x, const float* scale, const float* bias, float epsilon, float* out,
                      int64_t width) {
  Vec sum = {}, squares = {};
  if (bias)
    for (int64_t i = 0; i < width; i += kLanes) sum += load(x + i, width - i);
  const float mean = total(sum) / width;
  for (int64_t i = 0; i < width; i++) out[i] = x[i] - mean;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec centred = load(out + i, width - i);
    squares = fused(centred, centred, squares);
  }
  const float factor = 1 / std::sqrt(total(squares) / width + epsilon);
  for (int64_t i = 0; i < width; i++) out[i] = out[i] * factor * scale[i] + (bias ? bias[i] : 0.f);
}

// silu(x) * gain, or with no gain GELU's tanh form, which is also x times a sigmoid.
inline void activate(const float* x, const float* gain, float* out, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec v = load(x + i, width - i);
    Vec logit = gain ? v : 1.59576912f * (v + 0.044715f * v * v * v);
    Vec gated = logit < -60.f ? Vec{} : v / (1.f + exponential(-logit));
    store(out + i, gain ? gated * load(gain + i, width - i) : gated, width - i);
  }
}
