// Matmuls with weights that are stored in panels of kPanel outputs, [panels, width / kParts, kPanel, kParts],
// so that each thread reads one unbroken stream and no sum crosses lanes.
// Every output is summed in one order however many rows there are: that makes decoding bit-identical.
#pragma once
#include "quantised.h"
#include "team.h"

template <class T> constexpr int kPasses = kPaired<T> ? 1 : kParts<T>;  // multiplications per vector of T

constexpr int abreast(int64_t rows) { return std::clamp<int64_t>(kRows / rows, 1, kAbreast); }

// Per-thread working memory that only grows.
template <class T, int Name = 0> __attribute__((noinline)) T* scratch(size_t count) {
  thread_local std::vector<T> memory;
  if (memory.size() < count) memory.resize(count);
  return memory.data();
}

// Calls f with `rows` (1 to R) as a compile-time constant.
template <int R, class F> INLINE void with_rows(int rows, F&& f) {
  if (rows == R) f(std::integral_constant<int, R>());
  else if constexpr (R > 1) with_rows<R - 1>(rows, f);
}

template <class T> int64_t packed_size(int64_t width) { return ceil_div(width, kParts<T>) * kPasses<T>; }

// Rounds a row to T, as the 32-bit words that `tile` broadcasts. They go `stride` apart, so that rows interleave.
template <class T> __attribute__((noinline)) void pack(const float* row, int64_t width, uint32_t* to, int stride) {
  T* rounded = scratch<T, 1>(width + 1);
  for (int64_t i = 0; i < width; i++) rounded[i] = narrow<T>(row[i]);
  rounded[width] = 0;
  for (int64_t i = 0, words = packed_size<T>(width); i < words; i++) {
    if constexpr (kPasses<T> == 2) to[i * stride] = uint32_t(rounded[i]) << 16;
    else std::memcpy(to + i * stride, rounded + i * kParts<T>, 4);
  }
}

// A `Tile` of floats, and likewise for P - 1 more panels, each `gap` panels after the last.
// It needs every vector register, and spills when it is inlined or made a lambda.
template <class T, int R, int P = 1, bool Paged = true>
__attribute__((noinline)) void tile(const uint32_t* x, const T* panel, int64_t width, float* const* out,
                                    int64_t column, int64_t columns, const char* ahead, int pace,
                                    int64_t gap = 0) {
  const int64_t steps = ceil_div(width, kParts<T>), stride = gap * steps * kPanel * kParts<T>;
  Vec sum[P][R][kVectors] = {};
  for (int64_t step = steps; step > 0; step--, panel += kPanel * kParts<T>) {
    if constexpr (P > 1) {
      UNROLL for (int p = 0; p < P; p++) fetch<true>(ahead + p * stride * sizeof(T));
      ahead += kLine;
    } else fetch_on<Paged>(ahead, pace);
    UNROLL for (int pass = 0; pass < kPasses<T>; pass++, x += R) {
      UNROLL for (int p = 0; p < P; p++) {
        Vec weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load(panel + p * stride + v * kStep<T>);
        UNROLL for (int r = 0; r < R; r++) {
          const Vec input = (Vec)(Bits{} + x[r]);
          UNROLL for (int v = 0; v < kVectors; v++) {
            if constexpr (kPaired<T>) sum[p][r][v] = fused_pairs(weights[v], input, sum[p][r][v]);
            else sum[p][r][v] = fused(widen<T>(weights[v], pass), input, sum[p][r][v]);
          }
        }
      }
    }
  }
  float results[P][R][kPanel];
  UNROLL for (int p = 0; p < P; p++)
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < kVectors; v++) store(results[p][r] + v * kLanes, sum[p][r][v]);
  for (int p = 0; p < P; p++, column += gap * kPanel)
    for (int r = 0; r < R; r++)
      for (int c = 0; c < kPanel; c += kLanes)
        store(out[r] + column + c, load(results[p][r] + c), columns - column - c);
}

// Rows that pass through the same matrices, in groups that fit a tile.
struct Batch {
  const int64_t *from, *to;  // each one's row in the input, and in the outputs
  int64_t count;
  uint32_t* packed;

  int64_t groups() const { return ceil_div(count, kRows); }
  int64_t first_of(int64_t group) const { return count * group / groups(); }
};

// All that depends on how a matrix is held.
struct Format {
  Scheme scheme;
  int64_t words, lines;  // in a packed row of the input, and in a panel
  bool is_float;
  void (*pack)(const float* row, int64_t width, uint32_t* to, int stride);
  void (*tile)(int rows, const Tile&);
};

template <class T> Format float_format(int64_t width) {
  return {{}, packed_size<T>(width), ceil_div(width, kParts<T>), true, pack<T>, [](int rows, const Tile& t) {
    const T* panel = reinterpret_cast<const T*>(t.panel);
    if (t.gap)
      with_rows<kRows / 2>(rows, [&](auto R) {
        tile<T, R(), abreast(R())>(t.x, panel, t.width, t.out, t.column, t.columns, t.panel + 1024, 64, t.gap);
      });
    else with_rows<kRows>(rows, [&](auto R) { tile<T, R()>(t.x, panel, t.width, t.out, t.column, t.columns, t.ahead, t.pace); });
  }};
}

template <Kind K> Format quantised_format(const Scheme& scheme, int64_t width) {
  const int64_t lines = 1 + scheme.header_lines + ceil_div(width, kPadding) * kPadding * kBits<K> / 32;
  if constexpr (K != kFp8)
    if (scheme.rounds_inputs && scheme.group % Rounded<K>::kBlock == 0)
      return {scheme, Rounded<K>::words(width), lines, false, Rounded<K>::pack, [](int rows, const Tile& t) {
        with_rows<kRows>(rows, [&](auto R) { Rounded<K>::template tile<R()>(t); });
      }};
  return {scheme, Widened<K>::words(width), lines, false, Widened<K>::pack, Widened<K>::tile};
}

struct Matmul {
  const Format* format;
  const void* panels;
  float* out;  // [rows, columns]
  int64_t columns;
  const Batch* batch;
};

// Calls task(item, 0), ..., task(item, tasks_of(item) - 1) for each item, all in one job.
template <class Item, class Count, class Task>
void run_each(Team& team, const std::vector<Item>& items, const Count& tasks_of, const Task& task) {
  int64_t* starts = scratch<int64_t, 1>(items.size() + 1);
  starts[0] = 0;
  for (size_t i = 0; i < items.size(); i++) starts[i + 1] = starts[i] + tasks_of(items[i]);
  team.run(starts[items.size()], [&](int64_t index) {
    const int64_t i = std::upper_bound(starts, starts + items.size(), index) - starts - 1;
    task(items[i], index - starts[i]);
  });
}

// Each matmul's batch is one of `batches`, and none is empty.
inline void multiply(Team& team, const float* x, int64_t width, std::vector<Batch>& batches, std::vector<Matmul> matmuls) {
  if (matmuls.empty()) return;
  // Those that take their input in one form are one job.
  const Format& form = *matmuls[0].format;
  const auto others = std::partition(matmuls.begin(), matmuls.end(), [&](const Matmul& each) { return each.format->pack == form.pack; });
  multiply(team, x, width, batches, {others, matmuls.end()});
  matmuls.erase(others, matmuls.end());

  const int64_t words = form.words;
  int64_t rows = 0;
  for (const Batch& batch : batches) rows += batch.count;
  uint32_t* room = scratch<uint32_t>(rows * words);
  for (Batch& batch : batches) batch.packed = std::exchange(room, room + batch.count * words);
  run_each(team, batches, [](const Batch& batch) { return batch.groups(); }, [&](const Batch& batch, int64_t group) {
    const int64_t first = batch.first_of(group), size = batch.first_of(group + 1) - first;
    for (int r = 0; r < size; r++) form.pack(x + batch.from[first + r] * width, width, batch.packed + first * words + r, size);
  });

  // A task is one panel. It stays in the core's cache while every group of rows passes over it,
  // and each pass fetches its share of the next panel. A lone group fetches just ahead of itself.
  // With few rows, a matmul's first `gap` tasks take several panels each.
  auto wide_of = [&](const Matmul& matmul) { return form.is_float ? abreast(matmul.batch->count) : 1; };
  auto gap_of = [&](const Matmul& matmul) {
    return wide_of(matmul) > 1 ? matmul.columns / kPanel / wide_of(matmul) : 0;
  };
  auto tasks_of = [&](const Matmul& matmul) {
    return ceil_div(matmul.columns, kPanel) - gap_of(matmul) * (wide_of(matmul) - 1);
  };
  run_each(team, matmuls, tasks_of, [&](const Matmul& matmul, int64_t task) {
    const Batch& batch = *matmul.batch;
    const int64_t panel_bytes = matmul.format->lines * kLine;
    const int64_t groups = batch.groups(), lead = groups > 1 ? panel_bytes : kPages > 1 ? kBlock : 6144;
    const int64_t gap = gap_of(matmul), index = task < gap ? task : task + gap * (wide_of(matmul) - 1);
    const char* bytes = reinterpret_cast<const char*>(matmul.panels) + index * panel_bytes;
    for (int64_t group = 0; group < groups; group++) {
      const int64_t first = batch.first_of(group), size = batch.first_of(group + 1) - first;
      float* out[kRows];
      for (int r = 0; r < size; r++) out[r] = matmul.out + batch.to[first + r] * matmul.columns;
      // Without this, a quantised tile waits for the last one's stores to reach memory.
      for (int r = 0; r < size && !form.is_float; r++) fetch<false>(reinterpret_cast<const char*>(out[r] + index * kPanel));
      const char* ahead = bytes + lead + panel_bytes * group / groups;
      matmul.format->tile(size, {matmul.format->scheme, batch.packed + first * words, bytes, width, out, index * kPanel,
                                 matmul.columns, ahead, int(ceil_div(64, groups)), task < gap ? gap : 0});
    }
  });
}

// Several matmuls of one input. Rows that are not live cost nothing and come out as zeros.
inline void linear(Team& team, const float* x, const bool* live, int64_t rows, int64_t width, std::vector<Matmul>& matmuls) {
  int64_t* live_rows = scratch<int64_t>(rows);
  int64_t count = 0;
  for (int64_t row = 0; row < rows; row++) {
    if (live[row]) live_rows[count++] = row;
    else for (auto& matmul : matmuls) std::fill_n(matmul.out + row * matmul.columns, matmul.columns, 0.f);
  }
  if (count == 0) return;
  std::vector<Batch> batches{{live_rows, live_rows, count}};
  for (auto& matmul : matmuls) matmul.batch = batches.data();
  multiply(team, x, width, batches, matmuls);
}
