#include "runtime/tensor.h"

#include <algorithm>
#include <cstring>

#include "base/host_memory.h"

namespace detfuse {
namespace {

int64_t CountElements(const Ints& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, SaturatingMul);
}

template <class From, class To>
void CopyAs(const Tensor& from, const Tensor& to) {
  if (from.rank() == 0) return CopyAs<From, To>(Broadcast(from, {1}), Broadcast(to, {1}));
  // The inner loop takes the longest axis, so that 3x3 filters copy as fast as maps.
  Ints rows = from.shape;
  const int axis = rows.rend() - std::max_element(rows.rbegin(), rows.rend()) - 1;
  const int64_t length = std::exchange(rows[axis], 1);
  const int64_t from_step = from.strides[axis], to_step = to.strides[axis];
  ForEachIndex(rows, [&](const Ints& index) {
    const From* source = &from.at<From>(index);
    To* target = &to.at<To>(index);
    for (int64_t i = 0; i < length; ++i)
      target[i * to_step] = CastElement<To>(source[i * from_step]);
  });
}

}  // namespace

Status CheckSize(const Ints& shape) {
  if (shape.size() > kMaxRank)
    return InvalidArgumentError("rank ", shape.size(), " is past the limit of ", kMaxRank);
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > kMaxExtent) {
      return InvalidArgumentError("shape ", Bracketed(shape), " has an extent outside 0 to ",
                                  kMaxExtent);
    }
  }
  if (CountElements(shape) > kMaxElements) {
    return InvalidArgumentError("shape ", Bracketed(shape), " is past the limit of ", kMaxElements,
                                " elements");
  }
  return {};
}

Ints Evaluate(const Shape& shape, const Bindings& bindings) {
  return ListOf(shape, [&](const Dim& dim) { return dim.Evaluate(bindings); });
}

Ints AllAxes(int rank) {
  Ints axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Tensor Broadcast(const Tensor& tensor, const Ints& shape, std::optional<int> first_axis) {
  Tensor view{tensor.dtype, shape, Ints(shape.size()), tensor.data, tensor.owner};
  for (int axis = 0, to = first_axis.value_or(view.rank() - tensor.rank()); axis < tensor.rank();
       ++axis)
    view.strides[to++] = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
  return view;
}

StatusOr<Tensor> Tensor::Allocate(DType dtype, const Ints& shape, Layout layout) {
  RETURN_IF_ERROR(CheckSize(shape));
  const int64_t bytes = CountElements(shape) * SizeOf(dtype);
  const StatusOr<HostMemory> memory = AllocateHost(bytes);
  if (!memory.ok()) {
    return UnavailableError("out of host memory for ", dtype, Bracketed(shape), " (", bytes,
                            " bytes)");
  }
  return Tensor{dtype, shape, StridesOf(shape, layout), memory->get(), *memory};
}

StatusOr<Tensor> Tensor::FromBytes(DType dtype, const Ints& shape, std::string_view bytes) {
  RETURN_IF_ERROR(CheckSize(shape));
  const size_t needed = CountElements(shape) * SizeOf(dtype);
  if (bytes.size() != needed) {
    return InvalidArgumentError(dtype, Bracketed(shape), " takes ", needed, " bytes but has ",
                                bytes.size());
  }
  ASSIGN_OR_RETURN(Tensor tensor, Allocate(dtype, shape));
  bytes.copy(tensor.as<char>(), needed);
  for (size_t i = 0; dtype == DType::kBool && i < needed; ++i) tensor.as<bool>()[i] = bytes[i] != 0;
  return tensor;
}

Tensor Tensor::Scalar(float value) {
  const auto memory = std::make_shared<float>(value);
  return {DType::kF32, {}, {}, reinterpret_cast<std::byte*>(memory.get()), memory};
}

Tensor Tensor::Integers(const Ints& values, const Ints& shape) {
  const auto memory = std::make_shared<Ints>(values);
  return {DType::kI64, shape, StridesOf(shape), reinterpret_cast<std::byte*>(memory->data()),
          memory};
}

int64_t Tensor::size() const { return CountElements(shape); }

Tensor::Span Tensor::span() const {
  if (size() == 0) return {0, 0};
  Span span{0, SizeOf(dtype)};
  for (int axis = 0; axis < rank(); ++axis) {
    const int64_t reach = SaturatingMul((shape[axis] - 1) * SizeOf(dtype), strides[axis]);
    int64_t& end = reach < 0 ? span.begin : span.end;
    end = SaturatingAdd(end, reach);
  }
  return span;
}

void CopyElements(const Tensor& from, const Tensor& to) {
  // Most copies are of whole weights, for which a strided loop is several times slower.
  if (from.dtype == to.dtype && from.strides == to.strides && from.size() > 0 &&
      from.strides == StridesOf(from.shape)) {
    std::memmove(to.as<char>(), from.as<char>(), from.size() * SizeOf(from.dtype));
    return;
  }
  VisitDType(from.dtype, [&]<class From>(From) {
    VisitDType(to.dtype, [&]<class To>(To) { CopyAs<From, To>(from, to); });
  });
}

StatusOr<Tensor> Copy(const Tensor& tensor, DType dtype, Layout layout) {
  ASSIGN_OR_RETURN(Tensor copy, Tensor::Allocate(dtype, tensor.shape, layout));
  CopyElements(tensor, copy);
  return copy;
}

StatusOr<Tensor> Convert(const Tensor& tensor, DType dtype, Layout layout) {
  const bool is_so = tensor.dtype == dtype && tensor.strides == StridesOf(tensor.shape, layout);
  return is_so ? tensor : Copy(tensor, dtype, layout);
}

StatusOr<std::string> ToBytes(const Tensor& tensor) {
  ASSIGN_OR_RETURN(const Tensor dense, Convert(tensor, tensor.dtype));
  return std::string(dense.as<char>(), dense.size() * SizeOf(dense.dtype));
}

}  // namespace detfuse
