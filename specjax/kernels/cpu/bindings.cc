// The kernels as XLA custom calls. Their callers are in this folder, and pass arguments in the order named here.
#include <array>

#include "attention.h"
#include "call.h"
#include "delta.h"
#include "experts.h"

static Team* team;  // never freed: its threads outlive static destructors

static bool is_bf16(const Buffer& buffer) {
  require(buffer.type == XLA_FFI_DataType_BF16 || buffer.type == XLA_FFI_DataType_F32,
          "the CPU kernels take bfloat16 or float32");
  return buffer.type == XLA_FFI_DataType_BF16;
}

// Calls f with a value of the buffer's element type.
template <class F> static void with_type(const Buffer& buffer, const F& f) { is_bf16(buffer) ? f(Bf16()) : f(float()); }

// `schemes` has a row for each matrix of the call.
static Format format_of(const Buffer& panels, const int32_t* schemes, int index, int64_t width) {
  if (panels.type != XLA_FFI_DataType_U32) return is_bf16(panels) ? float_format<Bf16>(width) : float_format<float>(width);
  const Scheme& scheme = reinterpret_cast<const Scheme*>(schemes)[index];
  constexpr std::array formats{quantised_format<kInt4>, quantised_format<kInt8>, quantised_format<kFp4>, quantised_format<kFp8>};
  const Format format = formats.at(scheme.kind)(scheme, width);
  require(format.lines == panels.dim(-2), "a quantised matrix is not as wide as its input");
  return format;
}

// A cache is [rows, layers, heads, _, _], or lacks the axis of layers.
static int64_t layers_of(const Buffer& cache) { return cache.rank == 5 ? cache.dim(1) : 1; }

// x, live, a residual to add to the first result, the schemes, and a matrix for each result.
KERNEL(linear) {
  const Buffer x = call[0], live = call[1];
  std::vector<Format> formats(call.results());
  std::vector<Matmul> matmuls(call.results());
  for (int i = 0; i < call.results(); i++) {
    formats[i] = format_of(call[4 + i], call[3], i, x.dim(-1));
    matmuls[i] = {&formats[i], call[4 + i].data, call.result(i), call.result(i).dim(-1)};
  }
  linear(*team, x, live, live.size(), x.dim(-1), matmuls);
  if (const float* residual = call[2]) {
    float* out = matmuls[0].out;
    const int64_t width = matmuls[0].columns;
    each_row(*team, live.size(), width, [&](int64_t row) {
      for (int64_t i = row * width; i < (row + 1) * width; i++) out[i] += residual[i];
    });
  }
}

// Any results after the first are the caches again, in the same memory.
KERNEL(attend) {
  const Buffer q = call[0], k = call[1], v = call[2], cos = call[3], sin = call[4], start = call[5], count = call[6],
               keys = call[7], values = call[8], base = call[9], ancestor_mask = call[10], sinks = call[11];
  with_type(keys, [&](auto element) {
    using T = decltype(element);
    Attention<T>{q, k, v, cos, sin, start, count, static_cast<T*>(keys.data), static_cast<T*>(values.data),
                 call.result(0), base, ancestor_mask, sinks, layers_of(keys), call.layer(layers_of(keys)),
                 q.dim(0), q.dim(1), q.dim(2), keys.dim(-3), keys.dim(-2), q.dim(3), cos.dim(-1),
                 call.attribute<int64_t>("window"), ancestor_mask.dim(-1), call.attribute<float>("scale"),
                 call.attribute<bool>("wraps"), call.attribute<bool>("from_base")}.run(*team);
  });
}

// In every layer. The caches are the last two arguments, and the results.
KERNEL(commit) {
  const int32_t *start = call[0], *path = call[1], *count = call[2];
  const Buffer keys = call.result(0), values = call.result(1);
  const int64_t heads = layers_of(keys) * keys.dim(-3), slots = keys.dim(-2), dim = keys.dim(-1), nodes = call[1].dim(-1);
  const bool wraps = call.attribute<bool>("wraps");
  with_type(keys, [&](auto element) {
    using T = decltype(element);
    for (int64_t head = 0; head < keys.dim(0) * heads; head++)
      for (int64_t row = head / heads, i = 0; i < std::min<int64_t>(count[row], nodes); i++) {
        const int64_t first = start[row], from = first + path[row * nodes + i];
        if (first >= 0 && from > first + i && (wraps || from < slots))
          move_slot(static_cast<T*>(keys.data) + head * slots * dim, static_cast<T*>(values.data) + head * slots * dim,
                    dim, from % slots, (first + i) % slots);
      }
  });
}

// From q, v and any of the convolution's recent inputs.
static DeltaShape delta_shape(const Buffer& q, const Buffer& v, const Buffer& recent) {
  return {q.dim(0), layers_of(recent), q.dim(-3), q.dim(-2), v.dim(-2), q.dim(-1), v.dim(-1), recent.dim(-2)};
}

// The arguments of both come in the order of their structs' fields.
KERNEL(delta_rule) {
  const DeltaShape shape = delta_shape(call[2], call[4], call[5]);
  DeltaRule{shape, call.layer(shape.layers), call[0], call[1], {call[2], call[3], call[4]}, {call[5], call[6], call[7]},
            {call[8], call[9], call[10]}, call[11], call[12], call[13], call[14], call[15],
            call.result(0), call.result(1), call.result(2), call.result(3)}.run(*team);
}

KERNEL(commit_state) {
  DeltaCommit{delta_shape(call[4], call[6], call[0]), {call[0], call[1], call[2]}, call[3], {call[4], call[5], call[6]},
              call[7], call[8], call[9], call[10], call[11], call[10].dim(-1)}.run(*team);
}

KERNEL(route) {
  const float* logits = call[0];
  int32_t* chosen = call.result(0);
  float* shares = call.result(1);
  const int64_t experts = call[0].dim(-1), top = call.result(1).dim(-1);
  const bool renormalise = call.attribute<bool>("renormalise");
  require(1 <= top && top <= experts, "a token must choose from one to all of the experts");
  each_row(*team, call[0].size() / experts, experts * top, [&](int64_t row) {
    route(logits + row * experts, experts, top, renormalise, chosen + row * top, shares + row * top);
  });
}

// After `live` come the schemes, three weights, and their biases.
KERNEL(experts) {
  const Buffer x = call[0], chosen = call[1], shares = call[2], live = call[3];
  const int64_t hidden = x.dim(-1), inner = call.attribute<int64_t>("inner");
  auto format = [&](int m, int64_t width) { return format_of(call[5 + m], call[4], m, width); };
  Mixture{{format(0, hidden), format(1, hidden), format(2, inner)}, x, chosen, shares, live,
          {call[5].data, call[6].data, call[7].data}, {call[8], call[9], call[10]}, call.result(0), live.size(),
          chosen.dim(-1), call[5].dim(0), hidden, inner, Activation(call.attribute<int64_t>("kind"))}.run(*team);
}

KERNEL(normalise) {
  const float *x = call[0], *scale = call[1], *bias = call[2], epsilon = call.attribute<float>("epsilon");
  float* out = call.result(0);
  const int64_t width = call[0].dim(-1);
  each_row(*team, call[0].size() / width, width,
           [&](int64_t row) { normalise(x + row * width, scale, bias, epsilon, out + row * width, width); });
}

KERNEL(activate) {
  const float *x = call[0], *gain = call[1];
  float* out = call.result(0);
  const int64_t width = call[0].dim(-1), stride = call[1].size() > 1 ? width : 0;
  const auto kind = Activation(call.attribute<int64_t>("kind"));
  each_row(*team, call[0].size() / width, width, [&](int64_t row) {
    activate(kind, x + row * width, gain + row * stride, stride == 0, out + row * width, width);
  });
}

extern "C" void specjax_start(int threads) { team = new Team(threads); }
