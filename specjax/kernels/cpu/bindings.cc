// The kernels as XLA custom calls. cpu.py is the only caller, and an empty buffer stands for "none".
#include "attention.h"
#include "rowwise.h"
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

static ffi::Error Linear(Floats x, Flags live, ffi::RemainingArgs weights, ffi::RemainingRets outs) {
  auto multiply = [&](auto element) {
    using T = decltype(element);
    std::vector<Product<T>> products;
    for (size_t i = 0; i < weights.size(); i++) {
      Output out = *outs.get<Floats>(i);
      const void* panels = weights.get<ffi::AnyBuffer>(i)->untyped_data();
      products.push_back({static_cast<const T*>(panels), out->typed_data(), out->dimensions().back()});
    }
    linear(*team, x.typed_data(), live.typed_data(), live.element_count(), x.dimensions().back(), products);
  };
  const ffi::AnyBuffer first = *weights.get<ffi::AnyBuffer>(0);
  if (first.element_type() != ffi::U32) return with_type(first, multiply);
  if (first.dimensions()[2] == 1 + Codes<8>::kWords) multiply(Codes<8>());
  else multiply(Codes<4>());
  return ffi::Error::Success();
}

// The caches arrive twice, as inputs and as the outputs that alias them.
static ffi::Error Attend(Floats q, Floats k, Floats v, Floats cos, Floats sin, Integers start, Integers count,
                         ffi::AnyBuffer, ffi::AnyBuffer, Integers base, Flags ancestor_mask, int64_t window, Output out,
                         ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values) {
  return with_type(*keys, [&](auto element) {
    using T = decltype(element);
    auto shape = q.dimensions(), cache = keys->dimensions();
    Attention<T>{q.typed_data(), k.typed_data(), v.typed_data(), optional(cos), optional(sin),
                 start.typed_data(), count.typed_data(), static_cast<T*>(keys->untyped_data()),
                 static_cast<T*>(values->untyped_data()), out->typed_data(), base.typed_data(), ancestor_mask.typed_data(),
                 shape[0], shape[1], shape[2], cache[1], cache[2], shape[3], window,
                 ancestor_mask.dimensions().back()}.run(*team);
  });
}

static ffi::Error Commit(Integers start, Integers path, Integers count, ffi::AnyBuffer, ffi::AnyBuffer,
                       ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values) {
  return with_type(*keys, [&](auto element) {
    using T = decltype(element);
    const auto shape = keys->dimensions();
    const int64_t heads = shape[1], slots = shape[2], dim = shape[3], nodes = path.dimensions().back();
    for (int64_t head = 0; head < shape[0] * heads; head++)
      for (int64_t row = head / heads, i = 0; i < std::min<int64_t>(count.typed_data()[row], nodes); i++) {
        const int64_t first = start.typed_data()[row], from = first + path.typed_data()[row * nodes + i];
        if (first >= 0 && from > first + i && from < slots)
          move_slot(static_cast<T*>(keys->untyped_data()) + head * slots * dim,
                    static_cast<T*>(values->untyped_data()) + head * slots * dim, dim, from, first + i);
      }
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

static ffi::Error Activate(Floats x, Floats gain, Output out) {
  const int64_t width = x.dimensions().back();
  each_row(*team, x.element_count() / width, width, [&](int64_t row) {
    activate(x.typed_data() + row * width, optional(gain) ? optional(gain) + row * width : nullptr,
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
    ffi::Ffi::Bind().Arg<Floats>().Arg<Flags>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_attend, Attend,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
        .Arg<Integers>().Arg<Integers>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Integers>().Arg<Flags>()
        .Attr<int64_t>("window").Ret<Floats>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_commit, Commit,
    ffi::Ffi::Bind().Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
        .Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_normalise, Normalise,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Attr<float>("epsilon").Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_activate, Activate,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>());
