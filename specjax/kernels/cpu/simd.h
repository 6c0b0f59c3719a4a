// Vector arithmetic for AVX-512, AVX2 and NEON, written once on the compiler's vector types.
// Built with -ffp-contract=off, so a multiply and an add fuse only where the code says so.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// A tile of kRows x kVectors accumulators has to fit in the vector registers.
// A core may read memory faster in several streams: by walking up to kAbreast distant panels at once when
// there are few rows, or by asking for kPages neighbouring pages in turn. To AVX2, a page is 16 KiB.
#if defined(__AVX512F__) && defined(__SSE4A__)  // AMD's, which is a tenth faster with one
constexpr int kLanes = 16, kRows = 12, kVectors = 2, kAbreast = 1, kPages = 1;
#elif defined(__AVX512F__)
constexpr int kLanes = 16, kRows = 12, kVectors = 2, kAbreast = 1, kPages = 8;
#elif defined(__AVX2__) && defined(__FMA__)
constexpr int kLanes = 8, kRows = 6, kVectors = 2, kAbreast = 3, kPages = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRows = 6, kVectors = 4, kAbreast = 1, kPages = 1;
#else
constexpr int kLanes = 4, kRows = 3, kVectors = 4, kAbreast = 1, kPages = 1;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Bf16 = uint16_t;

constexpr int kPanel = kVectors * kLanes;

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T> constexpr int kParts = 4 / sizeof(T);     // float vectors in one vector of T
template <class T> constexpr int kStep = kLanes * kParts<T>;  // elements in one vector of T

// Asks for one line of a panel, into the nearest cache or the next.
template <bool Nearest> INLINE void fetch(const char* at) {
  UNROLL for (int part = 0; part < kPanel / 16; part++) __builtin_prefetch(at + 64 * part, 0, Nearest ? 3 : 2);
}

// Moves on through a stream, `pace` bytes for each cache line that is read. At full pace, it asks for
// the pages of a block in turn, and so for all of a block while it passes through it.
constexpr uintptr_t kPage = kLanes == 8 ? 16384 : 4096, kBlock = kPages * kPage, kLine = kPanel * 4;
template <bool Paged = true> INLINE void fetch_on(const char*& ahead, int pace) {
  const uintptr_t at = reinterpret_cast<uintptr_t>(ahead), line = at % kBlock / kLine;
  if (Paged && kPages > 1 && pace == 64) fetch<kLanes == 16>(ahead - at % kBlock + line % kPages * kPage + line / kPages * kLine);
  else fetch<false>(ahead);
  ahead += pace * kPanel / 16;
}

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Vec fused(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Reads at most `count` elements; the rest are zero.
template <class T> INLINE Vec load(const T* from, int64_t count = kStep<T>) {
  Vec v = {};
  if (count >= kStep<T>) std::memcpy(&v, from, sizeof v);
  else if (count > 0) std::memcpy(&v, from, count * sizeof(T));
  return v;
}

INLINE void store(float* to, Vec v, int64_t count = kLanes) {
  if (count >= kLanes) std::memcpy(to, &v, sizeof v);
  else if (count > 0) std::memcpy(to, &v, count * sizeof(float));
}

// Part 0 of a bfloat16 vector is its even elements and part 1 its odd ones: no shuffle is needed.
template <class T> INLINE Vec widen(Vec raw, int part) {
  if constexpr (std::is_same_v<T, float>) return raw;
  else return (Vec)(part ? (Bits)raw & 0xffff0000u : (Bits)raw << 16);
}

// Rounds to nearest even, and keeps a NaN a NaN.
template <class T> INLINE T narrow(float x) {
  if constexpr (std::is_same_v<T, float>) return x;
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// kPaired: the processor multiplies both halves of a 32-bit lane at once, so nothing needs widening.
#if defined(__AVX512BF16__)
template <class T> constexpr bool kPaired = std::is_same_v<T, Bf16>;
INLINE Vec fused_pairs(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#else
template <class T> constexpr bool kPaired = false;
Vec fused_pairs(Vec a, Vec b, Vec c);
#endif

// kHasDot: `dot` adds the four products of unsigned bytes a and signed bytes b in each 32-bit lane to c.
// kSignedDot: it takes those of a as signed too.
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
constexpr bool kHasDot = true, kSignedDot = false;
INLINE Ints dot(Bytes a, Bytes b, Ints c) {  // GCC copies the sums around the intrinsics
  if constexpr (kLanes == 16) asm("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  else asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasDot = true, kSignedDot = true;
INLINE Ints dot(Bytes a, Bytes b, Ints c) { return (Ints)vdotq_s32((int32x4_t)c, (int8x16_t)a, (int8x16_t)b); }
#else
constexpr bool kHasDot = false, kSignedDot = false;
Ints dot(Bytes a, Bytes b, Ints c);
#endif

// `byte_pairs` sums two such products in each 16-bit lane, and `short_pairs` two of those lanes.
#if defined(__AVX512BW__)
INLINE Shorts byte_pairs(Bytes a, Bytes b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints short_pairs(Shorts a) { return (Ints)_mm512_madd_epi16((__m512i)a, _mm512_set1_epi16(1)); }
#elif defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
INLINE Shorts byte_pairs(Bytes a, Bytes b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints short_pairs(Shorts a) { return (Ints)_mm256_madd_epi16((__m256i)a, _mm256_set1_epi16(1)); }
#else
INLINE Shorts byte_pairs(Bytes a, Bytes b) {
  return ((Shorts)a & 255) * ((Shorts)((Bits)b << 8) >> 8) + ((Shorts)a >> 8 & 255) * ((Shorts)b >> 8);
}
INLINE Ints short_pairs(Shorts a) { return ((Ints)a >> 16) + ((Ints)((Bits)a << 16) >> 16); }
#endif

INLINE Bytes look_up(const uint8_t (&table)[16], Bytes index) {
#if defined(__AVX512BW__)
  return (Bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), (__m512i)index);
#elif defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
  return (Bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)), (__m256i)index);
#elif defined(__aarch64__)
  return (Bytes)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)index);
#else
  for (int i = 0; i < 4 * kLanes; i++) index[i] = table[index[i]];
  return index;
#endif
}

// Has a sum worked out here. The compiler would otherwise put off a tile's integer sums, and spill their terms.
INLINE void pin(Ints& sum) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(sum));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(sum));
#endif
}

INLINE Vec floats(Bits whole) { return __builtin_convertvector((Ints)whole, Vec); }
INLINE Vec magnitude(Vec v) { return (Vec)((Bits)v & 0x7fffffffu); }

// To the nearest whole number, for sizes below 2^22.
INLINE Ints nearest(Vec v) { return (Ints)((Bits)(v + 12582912.f) - 0x4b400000); }

INLINE Ints lanes() {
  Ints index;
  for (int lane = 0; lane < kLanes; lane++) index[lane] = lane;
  return index;
}

INLINE float total(Vec v) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; lane++) sum += v[lane];
  return sum;
}

// e^x = 2^n e^r with |r| <= ln(2)/2, where seven Taylor terms reach float32 precision.
INLINE Vec exponential(Vec x) {
  x = x < -87.f ? splat(-87.f) : x;
  x = x > 88.f ? splat(88.f) : x;
  const float integer_shift = 12582912.f;  // 1.5 * 2^23: adding it leaves n in the low bits
  Vec shifted = fused(x, splat(1.44269504f), splat(integer_shift)), n = shifted - integer_shift;
  Vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
    series = fused(series, r, splat(term));
  return series * (Vec)(((Bits)shifted + 127) << 23);
}
