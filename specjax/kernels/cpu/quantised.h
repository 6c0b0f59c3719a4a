// Matmuls with quantised weights, which stay as codes until they are in registers.
// A panel is lines of one 32-bit word for each output: its gains, its groups' scales and zero points, its codes.
// panels.py writes them, and ../quantised.py says what they mean.
#pragma once
#include <cmath>

#include "simd.h"

enum Kind : int32_t { kInt4, kInt8, kFp4, kFp8 };
// A group has a float, whose lowest byte is int4's zero point, or half a word: a scale's byte and a zero point's.
enum Scales : int32_t { kFloats, kWholeNumbers, kExponents };

struct Scheme {
  Kind kind;
  Scales scales;
  int32_t group, header_lines, rounds_inputs;
};

// Part of a matmul: out[r][column + c] = x[r] . panel[c], for packed rows x and for columns below `columns`.
// For each cache line that it reads, it asks for one from `ahead` on, `pace` bytes after the last.
struct Tile {
  const Scheme& scheme;
  const uint32_t* x;
  const char* panel;
  int64_t width;
  float* const* out;
  int64_t column, columns;
  const char* ahead;
  int pace;
  int64_t gap;  // as in linear.h
};

constexpr int kPadding = 64;  // rows of codes are a multiple of this long
template <Kind K> constexpr int kBits = K == kInt4 || K == kFp4 ? 4 : 8;

// Walks through a panel.
template <Kind K> struct Reader {
  const Tile& tile;
  const Scheme scheme = tile.scheme;
  const int pace = tile.pace;
  const char* ahead = tile.ahead;
  const uint32_t* header = reinterpret_cast<const uint32_t*>(tile.panel) + kPanel;
  const uint32_t* codes = header + scheme.header_lines * kPanel;
  uint32_t group = 0, inputs = 0;

  INLINE explicit Reader(const Tile& tile) : tile(tile) {
    for (int line = 0; line <= scheme.header_lines; line++) fetch_on(ahead, pace);
  }

  INLINE const uint32_t* next_line() {
    fetch_on(ahead, pace);
    return std::exchange(codes, codes + kPanel);
  }

  INLINE void pass(int count) {
    if ((inputs += count) == scheme.group) group++, inputs = 0;
  }

  // Those of the present group, for vector v of the outputs. The zero point is in units of kZeroUnit.
  static constexpr float kZeroUnit = 1.f / 16 / 256;
  INLINE std::pair<Vec, Vec> scale_and_zero(int v) const {
    if (__builtin_expect(scheme.scales == kFloats, 0)) {
      const Bits word = (Bits)load(header + group * kPanel + v * kLanes);
      return {(Vec)(K == kInt4 ? word & ~255u : word), floats(word << 8 & 0xff00)};
    }
    const Bits half = (Bits)load(header + group / 2 * kPanel + v * kLanes) >> (group % 2 * 16);
    return {K == kFp4 && scheme.scales == kExponents ? (Vec)((half & 255) << 23) : floats(half & 255), floats(half & 0xff00)};
  }

  INLINE void finish(const float (*sums)[kPanel], int rows) const {
    for (int r = 0; r < rows; r++)
      for (int c = 0; c < kPanel; c += kLanes)
        store(tile.out[r] + tile.column + c, load(sums[r] + c) * load(header - kPanel + c), tile.columns - tile.column - c);
  }
};

// Inputs in 8 bits, with a scale for each block, which keeps an outlier's harm to its neighbours.
// A block's sum of products is exact, so no row depends on another.
template <Kind K> struct Rounded {
  static constexpr int kBlock = 8 * kBits<K>, kWords = kBlock / 4;
  // Codes are multiplied as unsigned bytes, as x86 has it. This many of them make 1, and this one is 0.
  static constexpr float kUnit = K == kFp4 ? 2 : 1, kZero = K == kFp4 ? 12 : kSignedDot ? 0 : 128;

  // With 8-bit weights, most of the error would come from the few blocks that have outliers. So one whose
  // scale is kOutlier times its row's mean has a second pass, over what rounding left.
  static constexpr int kPasses = K == kInt8 ? 2 : 1, kOutlier = 3, kRecord = kWords + 2;

  static int64_t words(int64_t width) { return ceil_div(width, kBlock) * kPasses * kRecord; }

  // Without a dot product, the products of inputs 0, 1, 4 and 5 are summed in 16 bits, and so on. With 8-bit
  // codes that cannot overflow, as long as their positive parts, and their negative ones, add up to at most 128.
  INLINE static float scale_of(const float* x) {
    using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
    auto with_next = [](Vec v) { return v + (Vec)((Pairs)v >> 32); };
    Ints peaks = {};  // as integers, NaN is the largest
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      Vec size = magnitude(load(x + i));
      if constexpr (K == kInt8 && !kHasDot) {
        const Vec sizes = with_next(size + magnitude(load(x + i + 4))), sum = with_next(load(x + i) + load(x + i + 4));
        size = ((lanes() + i) & 5) == 0 ? magnitude(sizes + magnitude(sum)) * .5f : Vec{};
      }
      peaks = (Ints)size > peaks ? (Ints)size : peaks;
    }
    int32_t peak = 0;
    for (int lane = 0; lane < kLanes; lane++) peak = std::max(peak, peaks[lane]);
    return ((Vec)(Ints{} + peak))[0] * (1.f / 126);  // rounding four of them may add 2
  }

  // A record is a block's bytes in the order of the codes' fields, its scale, and what each unit of a zero
  // point takes off. Gives the scale, and writes to `left` what rounding left.
  INLINE static float pack_block(const float* x, int64_t count, uint32_t* to, int stride, float* left = nullptr) {
    float last[kBlock + 4];
    if (count < kBlock + 4) std::fill(std::copy_n(x, count, last), last + kBlock + 4, 0.f), x = last;
    const float scale = scale_of(x), inverse = scale > 1e-30f ? 1 / scale : 0;
    int8_t rounded[kBlock], bytes[kBlock];
    int32_t whole[kBlock], sum = 0;
    UNROLL for (int i = 0; i < kBlock; i += kLanes) store((float*)whole + i, (Vec)nearest(load(x + i) * inverse));
    for (int i = 0; i < kBlock; i++) sum += whole[i], rounded[i] = whole[i];
    for (int i = 0; left && i < kBlock; i++) left[i] = x[i] - whole[i] * scale;
    for (int i = 0; i < kBlock; i += 8)
      UNROLL for (int j = 0; j < 8; j++) bytes[i + j] = rounded[i + (kBits<K> == 4 ? j % 4 * 2 + j / 4 : j)];
    const float ends[2] = {scale / kUnit, -sum * (scale / kUnit) * (K == kInt4 ? Reader<K>::kZeroUnit : kZero)};
    for (int word = 0; word < kWords; word++) std::memcpy(to + word * stride, bytes + 4 * word, 4);
    for (int end = 0; end < 2; end++) std::memcpy(to + (kWords + end) * stride, ends + end, 4);
    return scale;
  }

  static void pack(const float* row, int64_t width, uint32_t* to, int stride) {
    const int64_t blocks = ceil_div(width, kBlock), record = kRecord * stride;
    float sum = 0;
    for (int64_t i = 0; i < blocks; i++) sum += pack_block(row + i * kBlock, width - i * kBlock, to + i * kPasses * record, stride);
    for (int64_t i = 0; kPasses == 2 && i < blocks; i++, to += 2 * record) {
      float scale, left[kBlock];
      std::memcpy(&scale, to + kWords * stride, 4);
      if (scale * blocks > kOutlier * sum) {
        pack_block(row + i * kBlock, width - i * kBlock, to, stride, left);
        pack_block(left, kBlock, to + record, stride);
      } else to[record + kWords * stride] = to[record + (kWords + 1) * stride] = 0;  // another row's pass adds 0
    }
  }

  INLINE static Bytes unpacked(const uint32_t* line, int half) {
    const Bits word = (Bits)load(line);
    if constexpr (K == kInt8) return (Bytes)(kSignedDot ? word ^ 0x80808080u : word);
    const Bytes codes = (Bytes)((half ? word >> 4 : word) & 0x0f0f0f0fu);
    static constexpr uint8_t kValues[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return K == kFp4 ? look_up(kValues, codes) : codes;
  }

  template <int R> __attribute__((noinline)) static void tile(const Tile& tile) {
    // Sixteen products with int4 codes fit in 16 bits.
    constexpr bool kStaysShort = K == kInt4 && !kHasDot;
    Reader<K> reader(tile);
    alignas(64) float results[R][kPanel] = {};
    const uint32_t* x = tile.x;
    for (int64_t left = tile.width, pass = 0; left > 0;) {
      const auto start = std::pair(reader.codes, reader.ahead);
      Ints sum[R][kVectors] = {};
      UNROLL for (int word = 0; word < kWords; word += 2, x += 2 * R) {
        const uint32_t *first = reader.next_line(), *second = kBits<K> == 4 ? first : reader.next_line();
        Bytes a[kVectors], b[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++)
          a[v] = unpacked(first + v * kLanes, 0), b[v] = unpacked(second + v * kLanes, 1);
        UNROLL for (int r = 0; r < R; r++)
          UNROLL for (int v = 0; v < kVectors; v++) {
            const Bytes p = (Bytes)(Bits{} + x[r]), q = (Bytes)(Bits{} + x[R + r]);
            if constexpr (kHasDot) sum[r][v] = dot(b[v], q, dot(a[v], p, sum[r][v]));
            else {
              const Shorts four = byte_pairs(a[v], p) + byte_pairs(b[v], q);
              sum[r][v] = kStaysShort ? (Ints)((Shorts)sum[r][v] + four) : sum[r][v] + short_pairs(four);
            }
            pin(sum[r][v]);
          }
      }
      UNROLL for (int v = 0; v < kVectors; v++) {
        const auto [scale, zero] = reader.scale_and_zero(v);
        const Vec offset = K == kInt4 ? scale * zero : scale;
        UNROLL for (int r = 0; r < R; r++) {
          float* result = results[r] + v * kLanes;
          const Vec products = floats((Bits)(kStaysShort ? short_pairs((Shorts)sum[r][v]) : sum[r][v]));
          const Vec shifted = fused(offset, (Vec)(Bits{} + x[R + r]), load(result));
          store(result, fused(products, scale * (Vec)(Bits{} + x[r]), shifted));
        }
      }
      asm volatile("" : : "r"(results) : "memory");  // the registers are for the integer sums
      x += 2 * R;
      uint32_t is_wanted = 0;
      if (++pass < kPasses) UNROLL for (int r = 0; r < R; r++) is_wanted |= x[kWords * R + r];
      if (__builtin_expect(is_wanted != 0, 0)) reader.codes = start.first, reader.ahead = start.second;
      else x += (kPasses - pass) * kRecord * R, pass = 0, left -= kBlock, reader.pass(kBlock);
    }
    reader.finish(results, R);
  }
};

// Inputs as they are, in float32: for FP8, for small groups, and for a model that is in float32.
template <Kind K> struct Widened {
  static int64_t words(int64_t width) { return ceil_div(width, 8) * 8; }

  static void pack(const float* row, int64_t width, uint32_t* to, int stride) {
    for (int64_t i = 0; i < words(width); i++) std::memcpy(to + i * stride, i < width ? row + i : &kNothing, 4);
  }

  // Of the code in a word's highest bits.
  INLINE static Vec value(Bits word) {
    if constexpr (K == kInt4) return floats(word >> 28);
    if constexpr (K == kInt8) return floats(word >> 24) - 128.f;
    constexpr uint32_t bias = K == kFp8 ? 7 : 1, mask = K == kFp8 ? 0x07f00000 : 0x01c00000;
    // An exponent of 0 has no leading 1. Taking it off again, unlike a denormal, is quick on any processor.
    const Vec normal = (Vec)((word >> (K == kFp8 ? 4 : 6) & mask) + ((127 - bias) << 23));
    const Vec subnormal = fused(normal, splat(2), splat(-2.f / (1 << bias)));
    return (Vec)((Bits)(subnormal < normal ? subnormal : normal) | (word & 0x80000000u));
  }

  static void tile(int rows, const Tile& tile) {
    constexpr int fields = 32 / kBits<K>;
    Reader<K> reader(tile);
    alignas(64) float results[kRows][kPanel] = {};
    const uint32_t* x = tile.x;
    for (int64_t left = tile.width; left > 0; left -= 8, x += 8 * rows, reader.pass(8)) {
      const uint32_t *first = reader.next_line(), *second = fields == 8 ? first : reader.next_line();
      for (int v = 0; v < kVectors; v++) {
        const auto [scale, zero] = reader.scale_and_zero(v);
        Vec weights[8];
        UNROLL for (int i = 0; i < 8; i++) {
          weights[i] = value((Bits)load((i < 4 ? first : second) + v * kLanes) << (32 - (i % fields + 1) * kBits<K>));
          if constexpr (K == kInt4) weights[i] -= zero * reader.kZeroUnit;
        }
        for (int r = 0; r < rows; r++) {
          Vec sum = weights[0] * (Vec)(Bits{} + x[r]);
          UNROLL for (int i = 1; i < 8; i++) sum = fused(weights[i], (Vec)(Bits{} + x[i * rows + r]), sum);
          store(results[r] + v * kLanes, fused(sum, scale, load(results[r] + v * kLanes)));
        }
      }
    }
    reader.finish(results, rows);
  }

  static constexpr float kNothing = 0;
};
