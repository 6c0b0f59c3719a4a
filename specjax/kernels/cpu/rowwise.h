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

enum Activation { kSilu, kGelu, kClamped, kSigmoid, kTanh, kIdentity };  // as in protocols.py

INLINE Vec times_sigmoid(Vec v, Vec logit) { return logit < -60.f ? Vec{} : v / (1.f + exponential(-logit)); }
INLINE Vec at_most(Vec v, float limit) { return v > limit ? splat(limit) : v; }

// The activation of x, times any gain, which `is_single` if it is one number for all.
inline void activate(Activation kind, const float* x, const float* gain, bool is_single, float* out, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec v = load(x + i, width - i);
    if (kind == kSilu) v = times_sigmoid(v, v);
    else if (kind == kGelu) v = times_sigmoid(v, 1.59576912f * (v + 0.044715f * v * v * v));
    else if (kind == kClamped) v = times_sigmoid(at_most(v, 7), 1.702f * at_most(v, 7));
    else if (kind == kSigmoid) v = times_sigmoid(splat(1), v);
    else if (kind == kTanh) v = times_sigmoid(splat(2), 2.f * v) - 1.f;
    if (gain) {
      const Vec factor = is_single ? splat(*gain) : load(gain + i, width - i);
      v *= kind == kClamped ? 1.f - at_most(-at_most(factor, 7), 7) : factor;
    }
    store(out + i, v, width - i);
  }
}
