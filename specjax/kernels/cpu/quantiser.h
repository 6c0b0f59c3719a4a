// ../quantiser.py, step for step, as XLA's code for it is many times slower on a CPU. A lane is a group.
#pragma once
#include <cmath>

#include "simd.h"

INLINE Ints all(int32_t x) { return x - Ints{}; }
INLINE Ints clip(Ints x, int32_t least, int32_t most) { return x = x < least ? all(least) : x, x > most ? all(most) : x; }

INLINE Ints quotient(Ints dividend, Ints divisor) {
  const Ints guess = nearest(floats((Bits)dividend) / floats((Bits)divisor)), twice_left = 2 * (dividend - guess * divisor);
  return guess - (twice_left >= divisor) + (twice_left < -divisor);  // a true comparison is -1
}

struct Grid {
  Ints scale, zero, inverse = quotient(all(1 << 19), scale);

  INLINE Ints code(Ints units, int most) const { return clip(((units * inverse >> 19) + zero + 8) >> 4, 0, most); }
};

inline Grid search(const Ints* units, Ints low, Ints high) {
  Ints u = {}, best_scale = {}, best_zero = {};
  Bits uu = {}, least = ~Bits{};
  for (int i = 0; i < 32; i++) u += units[i], uu += (Bits)(units[i] * units[i]);
  for (int below : {-3, 2, 7})
    for (int above : {-3, 2, 7}) {
      Ints scale = clip(quotient(high - low, all(240 + below + above)), 1, 255), q = {}, qq = {}, uq = {};
      const Grid grid{scale, clip(quotient(-low, scale) - below, 0, 255)};
      for (int i = 0; i < 32; i++) {
        const Ints code = grid.code(units[i], 15);
        q += code, qq += (Ints)((Shorts)code * (Shorts)code), uq += units[i] * code;
      }
      const Ints spread = 32 * qq - q * q;
      const Ints fitted = clip(quotient(32 * uq - q * u, 16 * clip(spread, 1, 1 << 20)), 1, 255);
      auto zero_for = [&](Ints scale) { return quotient(16 * scale * q - u, 32 * scale); };
      scale = (spread > 0) & (zero_for(fitted) >> 8 == 0) ? fitted : scale;
      const Ints step = 16 * scale, zero = clip(zero_for(scale), 0, 255), offset = scale * zero;
      const Bits error = uu + (Bits)step * (Bits)(step * qq - 2 * uq - 2 * offset * q) + (Bits)offset * (Bits)(2 * u + 32 * offset);
      const Ints is_better = error < least;
      least = is_better ? error : least, best_scale = is_better ? scale : best_scale, best_zero = is_better ? zero : best_zero;
    }
  return {best_scale, best_zero};
}

// One row of floats, as their bits, whose width is a multiple of kLanes groups. Gives its gain.
template <int B> float quantise(const uint32_t* row, int64_t width, uint32_t* codes, uint8_t* scales, uint8_t* zeros) {
  constexpr int group = 8 * B, fields = 32 / B;
  int32_t bits = 0;  // as integers, NaN and infinity are the largest
  for (int64_t i = 0; i < width; i++) bits = std::max<int32_t>(bits, row[i] & 0x7fffffff);
  float peak;
  std::memcpy(&peak, &bits, 4);
  if (!std::isfinite(peak)) return NAN;
  int exponent;
  const float smallest = std::max(peak * float(1 / (255 * 16 * (B == 8 ? 127 : 7.5))), 1e-30f);
  const int digits = std::ceil(std::frexp(smallest, &exponent) * 256);
  const float inverse = std::ldexp(float((1 << 30) / digits), -22 - exponent);

  for (int64_t first = 0; first < width / group; first += kLanes) {
    Ints units[group], low = {}, high = {};
    for (int i = 0; i < group; i++) {
      Bits weights;
      UNROLL for (int lane = 0; lane < kLanes; lane++) weights[lane] = row[(first + lane) * group + i];
      const Ints rounded = units[i] = nearest((Vec)weights * inverse);
      low = rounded < low ? rounded : low, high = rounded > high ? rounded : high;
    }
    const Grid grid = B == 4 ? search(units, low, high)
                             : Grid{clip(quotient(high > -low ? high : -low, all(127 * 16)) + 1, 1, 255), all(128 * 16)};
    for (int word = 0; word < group / fields; word++) {
      Bits packed = {};
      UNROLL for (int i = 0; i < fields; i++) packed |= (Bits)grid.code(units[word * fields + i], (1 << B) - 1) << B * i;
      for (int lane = 0; lane < kLanes; lane++) codes[(first + lane) * group / fields + word] = packed[lane] ^ (B == 8) * 0x80808080u;
    }
    for (int lane = 0; lane < kLanes; lane++) {
      scales[first + lane] = grid.scale[lane];
      if (B == 4) zeros[first + lane] = grid.zero[lane];
    }
  }
  return std::ldexp(float(digits), exponent - 4);
}
