// A strided array in host or device memory.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <numeric>
#include <vector>

#include "base/status.h"
#include "runtime/dtype.h"
#include "runtime/layout.h"

namespace detfuse {

using Ints = std::vector<int64_t>;

inline int64_t OffsetOf(const Ints& index, const Ints& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
}

/// 0 to `rank - 1`.
Ints AllAxes(int rank);

/// Copying a tensor shares its elements.
struct Tensor {
  DType dtype = DType::kF32;
  Ints shape;
  Ints strides;                 // In elements; any sign.
  std::byte* data = nullptr;    // The element at index 0.
  std::shared_ptr<void> owner;  // Keeps `data` alive; null if the caller does.

  /// Zeroed host memory. Fails past the size limits or when memory runs out.
  static StatusOr<Tensor> Allocate(DType dtype, const Ints& shape,
                                   Layout layout = Layout::kRowMajor);
  /// A row-major host tensor from its little-endian elements, which must fill it exactly.
  static StatusOr<Tensor> FromBytes(DType dtype, const Ints& shape, std::string_view bytes);
  static Tensor Scalar(float value);
  /// `values` must fill `shape`.
  static Tensor Integers(const Ints& values, const Ints& shape);

  int rank() const { return shape.size(); }
  int64_t size() const;
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
  /// Axes that `index` leaves out are at 0.
  template <class T>
  T& at(const Ints& index) const {
    return as<T>()[OffsetOf(index, strides)];
  }

  /// The bytes that the elements span, as offsets from `data`.
  struct Span {
    int64_t begin, end;
  };
  Span span() const;
};

using NamedTensors = std::map<std::string, Tensor>;

Status CheckSize(const Ints& shape);
Ints Evaluate(const Shape& shape, const Bindings& bindings);
inline Shape ToShape(const Ints& extents) { return {extents.begin(), extents.end()}; }
inline Ints StridesOf(const Ints& shape, Layout layout = Layout::kRowMajor) {
  return Evaluate(DenseStrides(ToShape(shape), layout), {});
}

/// A view of the same elements in this shape, with its axis 0 along `first_axis` or, by default,
/// its last along the last.
Tensor Broadcast(const Tensor& tensor, const Ints& shape, std::optional<int> first_axis = {});

/// Copies between host tensors of one shape, converting as `CastElement` does.
void CopyElements(const Tensor& from, const Tensor& to);

/// The elements in new memory, without gaps, in this type and layout.
StatusOr<Tensor> Copy(const Tensor& tensor, DType dtype, Layout layout = Layout::kRowMajor);
/// The same, but `tensor` itself if it already is so.
StatusOr<Tensor> Convert(const Tensor& tensor, DType dtype, Layout layout = Layout::kRowMajor);

/// The elements in row-major order.
StatusOr<std::string> ToBytes(const Tensor& tensor);

/// The same, as floats or 64-bit integers.
template <class T>
StatusOr<std::vector<T>> ToVector(const Tensor& tensor) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, int64_t>);
  ASSIGN_OR_RETURN(const Tensor dense,
                   Convert(tensor, std::is_integral_v<T> ? DType::kI64 : DType::kF32));
  return std::vector<T>(dense.as<T>(), dense.as<T>() + dense.size());
}

/// Calls `visit(index)` for every index of `shape`, in row-major order.
template <class Visitor>
void ForEachIndex(const Ints& shape, const Visitor& visit) {
  if (Contains(shape, 0)) return;
  Ints index(shape.size());
  for (int axis = 0; axis >= 0;) {
    visit(index);
    for (axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
}

}  // namespace detfuse
