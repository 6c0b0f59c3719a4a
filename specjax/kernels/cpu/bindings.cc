// The kernels as XLA custom calls. Their callers are in this folder, and an empty buffer stands for "none".
#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;
using Flags = ffi::Buffer<ffi::PRED>;
using Output = ffi::Result<Floats>;

static Team* team;  // never freed: its threads outlive static destructors

static const float* optional(const Floats& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

// Calls f with a value of the buffer's element type.
template <class F> static ffi::Error with_type(const ffi::AnyBuffer& buffer, const F& f) {
  if (buffer.element_type() == ffi::BF16) f(Bf16());
  else if (buffer.element_type() == ffi::F32) f(float());
  else return ffi::Error::InvalidArgument("the CPU kernels take bfloat16 or float32");
  return ffi::Error::Success();
}

// As `with_type`, for panels, which may hold codes.
template <class F> static ffi::Error with_format(const ffi::AnyBuffer& panels, const F& f) {
  if (panels.element_type() != ffi::U32) return with_type(panels, f);
  const auto shape = panels.dimensions();
  if (shape[shape.size() - 2] == 1 + Codes<8>::kWords) f(Codes<8>());
  else f(Codes<4>());
  return ffi::Error::Success();
}

// Any `residual` is added to the first result.
static ffi::Error Linear(Floats x, Flags live, Floats residual, ffi::RemainingArgs weights, ffi::RemainingRets outs) {
  return with_format(*weights.get<ffi::AnyBuffer>(0), [&](auto element) {
    using T = decltype(element);
    std::vector<Product<T>> products;
    for (size_t i = 0; i < weights.size(); i++) {
      Output out = *outs.get<Floats>(i);
      const void* panels = weights.get<ffi::AnyBuffer>(i)->untyped_data();
      products.push_back({static_cast<const T*>(panels), out->typed_data(), out->dimensions().back()});
    }
    linear(*team, x.typed_data(), live.typed_data(), live.element_count(), x.dimensions().back(), products);
    if (const float* added = optional(residual)) {
      float* out = products[0].out;
      const int64_t width = products[0].columns;
      each_row(*team, live.element_count(), width, [&](int64_t row) {
        for (int64_t i = row * width; i < (row + 1) * width; i++) out[i] += added[i];
      });
    }
  });
}

// Any results after the first are the caches again, in the same memory.
static ffi::Error Attend(Floats q, Floats k, Floats v, Floats cos, Floats sin, Integers start, Integers count,
                         ffi::AnyBuffer keys, ffi::AnyBuffer values, Integers base, Flags ancestor_mask, Floats sinks,
                         int64_t window, float scale, bool wraps, bool from_base, Output out, ffi::RemainingRets) {
  return with_type(keys, [&](auto element) {
    using T = decltype(element);
    auto shape = q.dimensions(), cache = keys.dimensions();
    Attention<T>{q.typed_data(), optional(k), optional(v), optional(cos), optional(sin),
                 start.typed_data(), count.typed_data(), static_cast<T*>(keys.untyped_data()),
                 static_cast<T*>(values.untyped_data()), out->typed_data(), base.typed_data(), ancestor_mask.typed_data(),
                 optional(sinks), shape[0], shape[1], shape[2], cache[1], cache[2], shape[3], cos.dimensions().back(),
                 window, ancestor_mask.dimensions().back(), scale, wraps, from_base}.run(*team);
  });
}

static ffi::Error Commit(Integers start, Integers path, Integers count, ffi::AnyBuffer, ffi::AnyBuffer, bool wraps,
                         ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values) {
  return with_type(*keys, [&](auto element) {
    using T = decltype(element);
    const auto shape = keys->dimensions();
    const int64_t heads = shape[1], slots = shape[2], dim = shape[3], nodes = path.dimensions().back();
    for (int64_t head = 0; head < shape[0] * heads; head++)
      for (int64_t row = head / heads, i = 0; i < std::min<int64_t>(count.typed_data()[row], nodes); i++) {
        const int64_t first = start.typed_data()[row], from = first + path.typed_data()[row * nodes + i];
        if (first >= 0 && from > first + i && (wraps || from < slots))
          move_slot(static_cast<T*>(keys->untyped_data()) + head * slots * dim,
                    static_cast<T*>(values->untyped_data()) + head * slots * dim, dim, from % slots, (first + i) % slots);
      }
  });
}

// From q, v and any of the convolution's recent inputs.
static DeltaShape delta_shape(ffi::RemainingArgs& all, size_t q, size_t v, size_t recent) {
  const auto keys = all.get<Floats>(q)->dimensions(), values = all.get<Floats>(v)->dimensions();
  return {keys[0], keys[1], keys[2], values[2], keys[3], values[3], all.get<Floats>(recent)->dimensions()[2]};
}

// The arguments of both come in the order of their structs' fields.
static ffi::Error Delta(Integers count, Integers parents, ffi::RemainingArgs rest, Output out, Output keys,
                        Output updates, Output log_decays) {
  auto at = [&](size_t i) { return rest.get<Floats>(i)->typed_data(); };
  DeltaRule{delta_shape(rest, 0, 2, 3), count.typed_data(), parents.typed_data(), {at(0), at(1), at(2)},
            {at(3), at(4), at(5)}, {at(6), at(7), at(8)}, at(9), at(10), at(11), at(12), at(13),
            out->typed_data(), keys->typed_data(), updates->typed_data(), log_decays->typed_data()}.run(*team);
  return ffi::Error::Success();
}

static ffi::Error CommitState(ffi::RemainingArgs all, ffi::RemainingRets) {
  auto at = [&](size_t i) { return all.get<Floats>(i)->typed_data(); };
  const Integers path = *all.get<Integers>(10), count = *all.get<Integers>(11);
  DeltaCommit{delta_shape(all, 4, 6, 0), {at(0), at(1), at(2)}, at(3), {at(4), at(5), at(6)}, at(7), at(8), at(9),
              path.typed_data(), count.typed_data(), path.dimensions().back()}.run(*team);
  return ffi::Error::Success();
}

static ffi::Error Route(Floats logits, bool renormalise, ffi::Result<Integers> chosen, Output shares) {
  const int64_t experts = logits.dimensions().back(), top = shares->dimensions().back();
  if (top < 1 || top > experts) return ffi::Error::InvalidArgument("a token must choose from one to all of the experts");
  each_row(*team, logits.element_count() / experts, experts * top, [&](int64_t row) {
    route(logits.typed_data() + row * experts, experts, top, renormalise, chosen->typed_data() + row * top,
          shares->typed_data() + row * top);
  });
  return ffi::Error::Success();
}

// `rest` has three weights and then their biases.
static ffi::Error Experts(Floats x, Integers chosen, Floats shares, Flags live, ffi::RemainingArgs rest, int64_t inner,
                          int64_t kind, Output out) {
  auto weight = [&](size_t i) { return *rest.get<ffi::AnyBuffer>(i); };
  auto bias = [&](size_t i) { return optional(*rest.get<Floats>(3 + i)); };
  return with_format(weight(0), [&](auto element) {
    Mixture<decltype(element)>{x.typed_data(), chosen.typed_data(), shares.typed_data(), live.typed_data(),
                               {weight(0).untyped_data(), weight(1).untyped_data(), weight(2).untyped_data()},
                               {bias(0), bias(1), bias(2)}, out->typed_data(), int64_t(live.element_count()),
                               chosen.dimensions().back(), weight(0).dimensions()[0], x.dimensions().back(), inner,
                               Activation(kind)}.run(*team);
  });
}

static ffi::Error Normalise(Floats x, Floats scale, Floats bias, float epsilon, Output out) {
  const int64_t width = x.dimensions().back();
  each_row(*team, x.element_count() / width, width, [&](int64_t row) {
    normalise(x.typed_data() + row * width, scale.typed_data(), optional(bias), epsilon,
              out->typed_data() + row * width, width);
  });
  return ffi::Error::Success();
}

static ffi::Error Activate(Floats x, Floats gain, int64_t kind, Output out) {
  const int64_t width = x.dimensions().back(), stride = gain.element_count() > 1 ? width : 0;
  each_row(*team, x.element_count() / width, width, [&](int64_t row) {
    activate(Activation(kind), x.typed_data() + row * width, optional(gain) + row * stride, stride == 0,
             out->typed_data() + row * width, width);
  });
  return ffi::Error::Success();
}

extern "C" int specjax_panel() { return kPanel; }
extern "C" void specjax_arrange(const char* matrix, int64_t outputs, int64_t lanes, uint32_t* panels) {
  arrange(matrix, outputs, lanes, panels);
}
extern "C" void specjax_quantise(const float* matrix, int64_t outputs, int64_t width, int bits, uint32_t* panels) {
  (bits == 8 ? quantise<Codes<8>> : quantise<Codes<4>>)(matrix, outputs, width, panels);
}
extern "C" void specjax_start(int threads) { team = new Team(threads); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_linear, Linear,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Flags>().Arg<Floats>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_attend, Attend,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
        .Arg<Integers>().Arg<Integers>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Integers>().Arg<Flags>()
        .Arg<Floats>().Attr<int64_t>("window").Attr<float>("scale").Attr<bool>("wraps").Attr<bool>("from_base")
        .Ret<Floats>().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_commit, Commit,
    ffi::Ffi::Bind().Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
        .Attr<bool>("wraps").Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_delta_rule, Delta,
    ffi::Ffi::Bind().Arg<Integers>().Arg<Integers>().RemainingArgs()
        .Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_commit_state, CommitState, ffi::Ffi::Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_route, Route,
    ffi::Ffi::Bind().Arg<Floats>().Attr<bool>("renormalise").Ret<Integers>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_experts, Experts,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Integers>().Arg<Floats>().Arg<Flags>().RemainingArgs()
        .Attr<int64_t>("inner").Attr<int64_t>("kind").Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_normalise, Normalise,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Attr<float>("epsilon").Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_activate, Activate,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Attr<int64_t>("kind").Ret<Floats>());
