#include "frontend/onnx/tensor.h"

#include "absl/strings/numbers.h"

namespace detfuse {
namespace {

template <class Stored, class Field>
StatusOr<Tensor> FromField(DType dtype, const Ints& shape, const Field& field) {
  const std::vector<Stored> values(field.begin(), field.end());
  return Tensor::FromBytes(
      dtype, shape, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Stored)});
}

}  // namespace

StatusOr<DType> ImportDType(int onnx_type) {
  switch (onnx_type) {
    case onnx::TensorProto::FLOAT:
      return DType::kF32;
    case onnx::TensorProto::FLOAT16:
      return DType::kF16;
    case onnx::TensorProto::BFLOAT16:
      return DType::kBF16;
    case onnx::TensorProto::INT32:
      return DType::kI32;
    case onnx::TensorProto::INT64:
      return DType::kI64;
    case onnx::TensorProto::INT8:
      return DType::kI8;
    case onnx::TensorProto::UINT8:
      return DType::kU8;
    case onnx::TensorProto::BOOL:
      return DType::kBool;
    default:
      static const std::map<int, std::string> kNames = {
          {0, "UNDEFINED"}, {4, "UINT16"},  {5, "INT16"},      {8, "STRING"},     {11, "DOUBLE"},
          {12, "UINT32"},   {13, "UINT64"}, {14, "COMPLEX64"}, {15, "COMPLEX128"}};
      return InvalidArgumentError(
          "element type ", kNames.contains(onnx_type) ? kNames.at(onnx_type) : Cat(onnx_type),
          " is not supported; these are: ", Join(NamesIn(kDTypes), ", "));
  }
}

StatusOr<Tensor> TensorImporter::External(const onnx::TensorProto& proto, DType dtype,
                                          const Ints& shape) {
  std::map<std::string, std::string> fields = {{"offset", "0"}};
  for (const auto& entry : proto.external_data()) fields[entry.key()] = entry.value();
  const std::string& location = fields["location"];
  const bool lent = lent_.contains(location);
  if (!lent && !files_.contains(location)) {
    ASSIGN_OR_RETURN(files_[location], ReadFileBeside(model_, location));
  }
  const std::string_view file = lent ? lent_[location] : files_[location];
  uint64_t offset = 0, length = file.size();
  if (!absl::SimpleAtoi(fields["offset"], &offset) || offset > file.size() ||
      (fields.contains("length") && !absl::SimpleAtoi(fields["length"], &length))) {
    return InvalidArgumentError("its offset or length does not fit ", Quoted(location));
  }
  const std::string_view bytes = file.substr(offset, length);
  const bool usable = lent && dtype != DType::kBool && CheckSize(shape).ok() &&
                      reinterpret_cast<uintptr_t>(bytes.data()) % SizeOf(dtype) == 0 &&
                      Product(ToShape(shape)) * SizeOf(dtype) == std::ssize(bytes);
  if (!usable) return Tensor::FromBytes(dtype, shape, bytes);
  return Tensor{dtype, shape, StridesOf(shape),
                reinterpret_cast<std::byte*>(const_cast<char*>(bytes.data()))};
}

StatusOr<Tensor> TensorImporter::Import(const onnx::TensorProto& proto) {
  const bool is_double = proto.data_type() == onnx::TensorProto::DOUBLE;
  ASSIGN_OR_RETURN(const DType dtype, is_double ? DType::kI64 : ImportDType(proto.data_type()));
  const Ints shape(proto.dims().begin(), proto.dims().end());
  if (proto.data_location() == onnx::TensorProto::EXTERNAL) return External(proto, dtype, shape);
  if (proto.has_raw_data()) return Tensor::FromBytes(dtype, shape, proto.raw_data());
  if (is_double) return FromField<double>(dtype, shape, proto.double_data());
  if (dtype == DType::kF32) return FromField<float>(dtype, shape, proto.float_data());
  if (dtype == DType::kI64) return FromField<int64_t>(dtype, shape, proto.int64_data());
  if (dtype == DType::kI32) return FromField<int32_t>(dtype, shape, proto.int32_data());
  if (SizeOf(dtype) == 1) return FromField<uint8_t>(dtype, shape, proto.int32_data());
  return FromField<uint16_t>(dtype, shape, proto.int32_data());
}

}  // namespace detfuse
