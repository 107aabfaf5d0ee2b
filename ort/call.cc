#include "ort/call.h"

#include <span>

#include "runtime/tensor.h"

namespace detfuse::ort {
namespace {

Ort::Value HostTensorLike(Ort::ConstValue value) {
  const auto type = value.GetTensorTypeAndShapeInfo();
  const std::vector<int64_t> shape = type.GetShape();
  return Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(),
                                  type.GetElementType());
}

// A copy of a host's map of floats, which is stored in one layout, in the other.
Ort::Value InOtherLayout(Ort::ConstValue value, bool channels_last) {
  const Ints shape = ShapeOf(value);
  const auto type = value.GetTensorTypeAndShapeInfo().GetElementType();
  const DType dtype = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT     ? DType::kF32
                      : type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16 ? DType::kF16
                                                                      : DType::kBF16;
  const auto view = [&](const void* data, bool last) {
    return Tensor{dtype, shape, StridesOf(shape, last ? Layout::kChannelsLast : Layout::kRowMajor),
                  static_cast<std::byte*>(const_cast<void*>(data))};
  };
  Ort::Value copy = HostTensorLike(value);
  CopyElements(view(value.GetTensorRawData(), channels_last),
               view(copy.GetTensorRawData(), !channels_last));
  return copy;
}

template <class Bits>
bool Reaches(std::string_view bytes, Bits magnitude, Bits limit) {
  Bits found = 0;
  for (const Bits bits :
       std::span(reinterpret_cast<const Bits*>(bytes.data()), bytes.size() / sizeof(Bits)))
    found |= (bits & magnitude) >= limit;
  return found != 0;
}

}  // namespace

std::vector<int64_t> ShapeOf(Ort::ConstValue value) {
  ONNXTensorElementDataType type{};
  const int64_t* extents = nullptr;
  size_t rank = 0;
  Ort::ThrowOnError(
      Ort::GetApi().GetTensorElementTypeAndShapeDataReference(value, &type, &extents, &rank));
  return {extents, extents + rank};
}

std::string_view BytesOf(Ort::ConstValue value) {
  return {static_cast<const char*>(value.GetTensorRawData()), value.GetTensorSizeInBytes()};
}

bool HasExtremes(Ort::ConstValue value) {
  switch (value.GetTensorTypeAndShapeInfo().GetElementType()) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return Reaches<int32_t>(BytesOf(value), INT32_MAX, (127 + 100) << 23);
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
      return Reaches<int16_t>(BytesOf(value), INT16_MAX, 0x7c00);
    default:
      return false;
  }
}

void Site::Log(OrtLoggingLevel level, const std::string& message) const {
  const Ort::Status ignored(Ort::GetApi().Logger_LogMessage(
      logger, level, Cat(kName, ": ", message).c_str(), "call.cc", __LINE__, "Log"));
}

Ort::ConstValue Call::Input(size_t index) const {
  const auto copy = copies_.find(index);
  return copy != copies_.end() ? copy->second.GetConst() : context.GetInput(index);
}

Ort::ConstValue Call::Detach(size_t index) {
  const Ort::ConstValue value = Input(index);
  Ort::Value copy =
      site_.gpu
          ? site_.memory.NewTensor(value.GetTensorTypeAndShapeInfo().GetElementType(),
                                   ShapeOf(value), value.GetTensorSizeInBytes(), *site_.gpu, stream)
          : HostTensorLike(value);
  site_.memory.Copy(value, copy.GetUnowned(), stream);
  return copies_.insert_or_assign(index, std::move(copy)).first->second.GetConst();
}

Ort::ConstValue Call::Fetch(Slot slot) {
  Ort::ConstValue value = Input(slot.index);
  if (site_.gpu && IsOnGpu(value)) {
    Ort::Value& copy = fetched_.emplace_back(HostTensorLike(value));
    site_.memory.Copy(value, copy.GetUnowned(), stream);
    value = copy.GetConst();
  }
  return slot.channels_last ? fetched_.emplace_back(InOtherLayout(value, true)).GetConst() : value;
}

void Call::Store(Slot slot, Ort::Value value) {
  if (slot.channels_last) value = InOtherLayout(value.GetConst(), false);
  const Ort::ConstValue result = value.GetConst();
  site_.memory.Copy(result, context.GetOutput(slot.index, ShapeOf(result)), stream);
}

void* Call::Reserve(const Ints& shape, size_t element_bytes) {
  constexpr auto kBytes = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
  const int64_t bytes = *(Product(ToShape(shape)) * static_cast<int64_t>(element_bytes)).constant();
  reserved_.push_back(
      site_.gpu ? site_.memory.NewTensor(kBytes, {bytes}, bytes, *site_.gpu, stream)
                : Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), &bytes, 1, kBytes));
  return reserved_.back().GetTensorMutableRawData();
}

void Call::StoreCorner(Slot slot, const void* memory, Ints room, Ints shape, size_t element_bytes) {
  auto* to =
      static_cast<std::byte*>(context.GetOutput(slot.index, shape).GetTensorMutableRawData());
  if (Contains(shape, 0)) return;
  for (Ints* extents : {&room, &shape}) {
    if (slot.channels_last) std::rotate(extents->begin() + 1, extents->begin() + 2, extents->end());
  }
  // The last axis that is cut, and those after it, make one run of bytes.
  const Ints strides = StridesOf(room);
  size_t run = element_bytes;
  for (bool whole = true; whole && !shape.empty(); shape.pop_back()) {
    whole = shape.back() == room[shape.size() - 1];
    run *= shape.back();
  }
  ForEachIndex(shape, [&](const Ints& index) {
    const auto* from =
        static_cast<const std::byte*>(memory) + OffsetOf(index, strides) * element_bytes;
    if (site_.gpu) site_.memory.CopyOn(*site_.gpu, from, to, run, stream);
    if (!site_.gpu) std::copy_n(from, run, to);
    to += run;
  });
}

}  // namespace detfuse::ort
