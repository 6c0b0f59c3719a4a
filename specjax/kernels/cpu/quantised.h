// Matmuls with 8- and 4-bit weights. Inputs are rounded to 16 bits, so that their outliers do no harm.
// For each group of inputs, a panel has a line of float scales and then lines of 32-bit words of codes.
// Field f of a word's half h is input 2f + h, so that shifts alone give pairs of neighbours.
#pragma once
#include <cmath>

#include "simd.h"

template <int B> struct Codes {
  static constexpr int kBits = B, kGroup = B == 8 ? 64 : 32, kFields = 16 / B, kWords = kGroup * B / 32;
  uint32_t word;
};
template <class T> constexpr bool kQuantised = std::is_class_v<T>;

// The value that is furthest from zero, or NaN if any is not finite.
inline float extreme(const float* values, int64_t count) {
  Vec low = {}, high = {}, poison = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = load(values + i, count - i);
    low = v < low ? v : low, high = v > high ? v : high, poison += v * 0.f;
  }
  float least = 0, most = 0;
  for (int lane = 0; lane < kLanes; lane++) least = std::min(least, low[lane]), most = std::max(most, high[lane]);
  return (most > -least ? most : least) + total(poison);
}

// To the nearest whole number, for sizes below 2^22.
INLINE Ints nearest(Vec v) { return (Ints)(v + 12582912.f) - 0x4b400000; }

// A group's extreme weight takes the lowest code, which has no positive twin.
template <class T> void quantise(const float* matrix, int64_t outputs, int64_t width, uint32_t* panels) {
  constexpr int lowest = -(1 << (T::kBits - 1)), lines = 1 + T::kWords;
  const int64_t groups = ceil_div(width, T::kGroup);
  std::fill_n(panels, ceil_div(outputs, kPanel) * groups * lines * kPanel, 0);
  for (int64_t output = 0; output < outputs; output++)
    for (int64_t group = 0; group < groups; group++) {
      const float* from = matrix + output * width + group * T::kGroup;
      const int64_t count = std::min<int64_t>(T::kGroup, width - group * T::kGroup);
      const float scale = extreme(from, count) / lowest, inverse = std::abs(scale) > 1e-30f ? 1 / scale : 0;
      uint32_t* to = panels + (output / kPanel * groups + group) * lines * kPanel + output % kPanel;
      std::memcpy(to, &scale, 4);
      int32_t codes[T::kGroup];
      for (int i = 0; i < T::kGroup; i += kLanes) {
        const Ints rounded = nearest(load(from + i, count - i) * inverse);
        std::memcpy(codes + i, &rounded, sizeof rounded);
      }
      for (int word = 0; word < T::kWords; word++) {
        uint32_t fields = 0;
        UNROLL for (int i = 0; i < 2 * T::kFields; i++) {
          const uint32_t code = std::min(codes[word * 2 * T::kFields + i], -lowest - 1) & (-2 * lowest - 1);
          fields |= code << (i % 2 * 16 + i / 2 * T::kBits);
        }
        to[(1 + word) * kPanel] = fields;
      }
    }
}

// A row as its scale and then pairs of 16-bit integers: `words` in all, `stride` apart.
inline void pack_integers(const float* row, int64_t width, int64_t words, uint32_t* to, int stride) {
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  const float scale = extreme(row, width) / 32767, inverse = std::abs(scale) > 1e-30f ? 1 / scale : 0;
  std::memcpy(to, &scale, 4);
  for (int64_t word = 1, i = 0; word < words; i += kLanes) {
    const Halves rounded = __builtin_convertvector(nearest(load(row + i, width - i) * inverse), Halves);
    UNROLL for (int pair = 0; pair < kLanes / 2; pair++, word++)
      std::memcpy(to + word * stride, reinterpret_cast<const char*>(&rounded) + 4 * pair, 4);
  }
}

// As `tile` in linear.h. A group's sum is exact.
template <class T, int R>
__attribute__((noinline)) void integer_tile(const uint32_t* x, const T* panel, int64_t width, float* const* out,
                                            int64_t column, int64_t columns, const char* ahead, int pace) {
  const float* line = reinterpret_cast<const float*>(panel);
  auto next_line = [&] {
    fetch_on(ahead, pace);
    return std::exchange(line, line + kPanel);
  };
  float gains[R], results[R][kPanel] = {};
  std::memcpy(gains, std::exchange(x, x + R), sizeof gains);
  for (int64_t group = ceil_div(width, T::kGroup); group > 0; group--) {
    const float* scales = next_line();
    Ints sum[R][kVectors] = {};
    _Pragma("GCC unroll 2") for (int word = 0; word < T::kWords; word++) {
      const float* codes = next_line();
      UNROLL for (int field = 0; field < T::kFields; field++, x += R) {
        Shorts weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++)
          weights[v] = (Shorts)load(codes + v * kLanes) << (16 - T::kBits * (field + 1)) >> (16 - T::kBits);
        UNROLL for (int r = 0; r < R; r++)
          UNROLL for (int v = 0; v < kVectors; v++)
            sum[r][v] = integer_pairs(weights[v], (Shorts)(Bits{} + x[r]), sum[r][v]);
      }
    }
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0, c = 0; v < kVectors; v++, c += kLanes)
        store(results[r] + c, fused(__builtin_convertvector(sum[r][v], Vec), load(scales + c), load(results[r] + c)));
  }
  for (int r = 0; r < R; r++)
    for (int c = 0; c < kPanel; c += kLanes)
      store(out[r] + column + c, load(results[r] + c) * gains[r], columns - column - c);
}
