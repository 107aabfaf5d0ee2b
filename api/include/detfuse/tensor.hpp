// Tensors for C++17 hosts, in place of filling in a `DLTensor`. `detfuse.hpp` includes this.
#pragma once

#if __cplusplus < 201703L
#error "detfuse's C++ headers need C++17, as with -std=c++17"
#endif

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "detfuse.h"

namespace detfuse {
inline namespace v2 {

class Error : public std::runtime_error {
 public:
  Error(detfuse_code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  detfuse_code code() const { return code_; }

 private:
  detfuse_code code_;
};

/// The element type of a C++ number. For fp16, write `DLDataType{kDLFloat, 16, 1}`.
template <class T>
constexpr DLDataType DataTypeOf() {
  static_assert(std::is_arithmetic_v<T>);
  constexpr uint8_t kBool = 6;  // Older DLPack headers do not name it.
  return {std::is_same_v<std::remove_cv_t<T>, bool> ? kBool
          : std::is_floating_point_v<T>             ? uint8_t{kDLFloat}
          : std::is_signed_v<T>                     ? uint8_t{kDLInt}
                                                    : uint8_t{kDLUInt},
          sizeof(T) * 8, 1};
}

/// Describes memory that the caller owns. Strides count elements, and are row-major if none are
/// given.
class TensorView {
 public:
  using Extents = std::vector<int64_t>;

  TensorView(const void* data, DLDataType dtype, Extents shape, Extents strides = {},
             DLDevice device = {kDLCPU, 0})
      : data_(const_cast<void*>(data)),
        dtype_(dtype),
        device_(device),
        shape_(std::move(shape)),
        strides_(std::move(strides)) {
    int64_t count = 1;
    const bool dense = strides_.empty();
    if (dense) strides_.resize(shape_.size());
    if (strides_.size() != shape_.size()) Refuse("a tensor needs one stride for each axis");
    for (size_t axis = shape_.size(); axis-- > 0;) {
      if (dense) strides_[axis] = count;
      if (shape_[axis] < 0 || __builtin_mul_overflow(count, shape_[axis], &count))
        Refuse("a tensor's shape is negative or too large");
    }
    size_ = count;
  }
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  TensorView(const T* data, Extents shape, Extents strides = {}, DLDevice device = {kDLCPU, 0})
      : TensorView(data, DataTypeOf<T>(), std::move(shape), std::move(strides), device) {}
  TensorView(const DLTensor& tensor)  // NOLINT(google-explicit-constructor)
      : TensorView(static_cast<char*>(tensor.data) + tensor.byte_offset, tensor.dtype,
                   Extents(tensor.shape, tensor.shape + tensor.ndim),
                   Extents(tensor.strides, tensor.strides + (tensor.strides ? tensor.ndim : 0)),
                   tensor.device) {}

  const Extents& shape() const { return shape_; }
  const Extents& strides() const { return strides_; }
  DLDataType dtype() const { return dtype_; }
  /// The number of elements.
  int64_t size() const { return size_; }

  /// The first element. It throws unless `T` is `void` or the elements' type.
  template <class T = void>
  T* data() const {
    if constexpr (!std::is_void_v<T>) {
      constexpr DLDataType kWanted = DataTypeOf<T>();
      if (dtype_.code != kWanted.code || dtype_.bits != kWanted.bits)
        Refuse("the tensor holds " + NameOf(dtype_) + ", not " + NameOf(kWanted));
    }
    return static_cast<T*>(data_);
  }
  /// An element in the host's memory, as in `boxes.at<float>(i, 2)`. It checks the indices.
  template <class T, class... Indices>
  T& at(Indices... indices) const {
    const int64_t index[] = {static_cast<int64_t>(indices)..., 0};
    if (sizeof...(indices) != shape_.size())
      Refuse("the tensor has " + std::to_string(shape_.size()) +
             " axes, and needs as many indices");
    int64_t offset = 0;
    for (size_t axis = 0; axis != sizeof...(indices); ++axis) {
      if (index[axis] < 0 || index[axis] >= shape_[axis]) {
        Refuse("index " + std::to_string(index[axis]) + " is outside an axis of size " +
               std::to_string(shape_[axis]));
      }
      offset += index[axis] * strides_[axis];
    }
    return data<T>()[offset];
  }

  /// The result points into this view, so a temporary has none.
  operator DLTensor() const& {  // NOLINT(google-explicit-constructor)
    return {data_,
            device_,
            static_cast<int>(shape_.size()),
            dtype_,
            const_cast<int64_t*>(shape_.data()),
            const_cast<int64_t*>(strides_.data()),
            0};
  }
  operator DLTensor() const&& = delete;

 private:
  friend class HostTensor;

  [[noreturn]] static void Refuse(const std::string& why) { throw Error(DETFUSE_INVALID, why); }
  static std::string NameOf(DLDataType type) {
    const char* const names[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    return names[type.code % std::size(names)] + std::to_string(type.bits);
  }

  void* data_;
  DLDataType dtype_;
  DLDevice device_;
  Extents shape_, strides_;
  int64_t size_ = 0;
  std::shared_ptr<void> memory_;  // A `HostTensor`'s, which a view of it keeps alive.
};

/// A row-major tensor that owns its memory on the host. The elements start with no value, and
/// copies share them.
class HostTensor : public TensorView {
 public:
  HostTensor(DLDataType dtype, Extents shape) : TensorView(nullptr, dtype, std::move(shape)) {
    constexpr std::align_val_t kAlignment{64};
    size_t bytes = 0;
    if (__builtin_mul_overflow(size_, dtype.bits / 8, &bytes)) Refuse("a tensor is too large");
    data_ = ::operator new(bytes, kAlignment);
    memory_.reset(data_, [=](void* block) { ::operator delete(block, kAlignment); });
  }
  template <class T>
  static HostTensor Of(Extents shape) {
    return {DataTypeOf<T>(), std::move(shape)};
  }

 private:
  friend class Execution;

  // Keeps the leading corner, and closes the gaps between its rows.
  void Shrink(const Extents& shape) {
    const TensorView corner(data_, dtype_, shape);
    size_t outer = 0;  // The axes after this one are whole.
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != shape_[axis]) outer = axis;
    }
    const int64_t size = dtype_.bits / 8, run = outer > 0 ? corner.strides_[outer - 1] : 0;
    for (int64_t to = run; run > 0 && to < corner.size_; to += run) {
      int64_t from = 0;
      for (size_t axis = 0; axis < outer; ++axis)
        from += to / corner.strides_[axis] % shape[axis] * strides_[axis];
      std::memmove(static_cast<char*>(data_) + to * size, static_cast<char*>(data_) + from * size,
                   run * size);
    }
    shape_ = corner.shape_;
    strides_ = corner.strides_;
    size_ = corner.size_;
  }
};

}  // namespace v2
}  // namespace detfuse
