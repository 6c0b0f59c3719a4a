// One call from XLA, read through the C interface of its FFI. The C++ one takes longer to compile than the kernels.
#pragma once
#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "xla/ffi/api/c_api.h"

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

// It converts to a pointer to its own type of element. An empty one stands for "none", and gives null.
struct Buffer {
  XLA_FFI_DataType type;
  void* data;
  const int64_t* shape;
  int64_t rank;

  // The length of an axis. Negative ones count from the end.
  int64_t dim(int axis) const { return shape[axis < 0 ? rank + axis : axis]; }

  int64_t size() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++) count *= shape[axis];
    return count;
  }

  operator float*() const { return static_cast<float*>(checked(XLA_FFI_DataType_F32)); }
  operator int32_t*() const { return static_cast<int32_t*>(checked(XLA_FFI_DataType_S32)); }
  operator bool*() const { return static_cast<bool*>(checked(XLA_FFI_DataType_PRED)); }

  __attribute__((noinline)) void* checked(XLA_FFI_DataType expected) const {
    require(type == expected, "an argument of a CPU kernel has the wrong type");
    return size() ? data : nullptr;
  }
};

// The last argument is a layer's index. The attribute `stacked` has a bit for each argument that is a stack
// of weights, [layers, ...], and of those a kernel sees that layer alone.
class Call {
 public:
  explicit Call(const XLA_FFI_CallFrame& frame) : frame_(frame), stacked_(attribute<int64_t>("stacked")) {}

  int64_t results() const { return frame_.rets.size; }
  Buffer result(int index) const { return buffer(frame_.rets.rets[index]); }

  __attribute__((noinline)) Buffer operator[](int index) const {
    const Buffer whole = buffer(frame_.args.args[index]);
    if (!(stacked_ >> index & 1)) return whole;
    Buffer part{whole.type, whole.data, whole.shape + 1, whole.rank - 1};
    const int64_t bytes = part.size() * (whole.type == XLA_FFI_DataType_BF16 ? 2 : 4);
    part.data = static_cast<char*>(whole.data) + layer(whole.dim(0)) * bytes;
    return part;
  }

  int64_t layer(int64_t layers) const {
    const int32_t* index = buffer(frame_.args.args[frame_.args.size - 1]);
    require(0 <= *index && *index < layers, "a layer's index is outside its stack");
    return *index;
  }

  template <class T> __attribute__((noinline)) T attribute(std::string_view name) const {
    for (int64_t i = 0; i < frame_.attrs.size; i++)
      if (std::string_view(frame_.attrs.names[i]->ptr, frame_.attrs.names[i]->len) == name)
        return *static_cast<T*>(static_cast<XLA_FFI_Scalar*>(frame_.attrs.attrs[i])->value);
    throw std::invalid_argument("a CPU kernel lacks one of its attributes");
  }

 private:
  static Buffer buffer(void* erased) {
    const auto* given = static_cast<XLA_FFI_Buffer*>(erased);
    return {given->dtype, given->data, given->dims, given->rank};
  }

  const XLA_FFI_CallFrame& frame_;
  const int64_t stacked_;
};

// XLA calls a handler once to ask which version of the interface it was built for, and after that to run it.
__attribute__((noinline)) inline XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void (*kernel)(const Call&)) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0, metadata->state_type_id = {};
    return nullptr;
  }
  try {
    kernel(Call(*frame));
    return nullptr;
  } catch (const std::exception& error) {
    XLA_FFI_Error_Create_Args failure{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.what(),
                                      XLA_FFI_Error_Code_INVALID_ARGUMENT};
    return frame->api->XLA_FFI_Error_Create(&failure);
  }
}

// Defines the handler `specjax_<name>`, whose body follows and reads `call`.
#define KERNEL(name)                                                                                        \
  static void name##_kernel(const Call& call);                                                              \
  extern "C" XLA_FFI_Error* specjax_##name(XLA_FFI_CallFrame* frame) { return handle(frame, name##_kernel); } \
  static void name##_kernel(const Call& call)
