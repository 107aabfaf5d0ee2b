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
  using enum onnx::TensorProto::DataType;
  static const std::map<int, DType> kTypes = {
      {FLOAT, DType::kF32}, {FLOAT16, DType::kF16}, {BFLOAT16, DType::kBF16}, {INT32, DType::kI32},
      {INT64, DType::kI64}, {INT8, DType::kI8},     {UINT8, DType::kU8},      {BOOL, DType::kBool}};
  static const std::map<int, std::string> kNames = {
      {0, "UNDEFINED"}, {4, "UINT16"},  {5, "INT16"},      {8, "STRING"},     {11, "DOUBLE"},
      {12, "UINT32"},   {13, "UINT64"}, {14, "COMPLEX64"}, {15, "COMPLEX128"}};
  if (kTypes.contains(onnx_type)) return kTypes.at(onnx_type);
  return InvalidArgumentError("element type ",
                              kNames.contains(onnx_type) ? kNames.at(onnx_type) : Cat(onnx_type),
                              " is not supported; these are: ", Join(NamesIn(kDTypes), ", "));
}

StatusOr<Tensor> TensorImporter::External(const onnx::TensorProto& proto, DType dtype,
                                          const Ints& shape) {
  std::map<std::string, std::string> fields = {{"offset", "0"}};
  for (const auto& entry : proto.external_data) fields[entry.key] = entry.value;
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
  const bool is_double = proto.data_type == onnx::TensorProto::DOUBLE;
  ASSIGN_OR_RETURN(const DType dtype, is_double ? DType::kI64 : ImportDType(proto.data_type));
  const Ints& shape = proto.dims;
  if (proto.data_location == onnx::TensorProto::EXTERNAL) return External(proto, dtype, shape);
  if (proto.raw_data) return Tensor::FromBytes(dtype, shape, *proto.raw_data);
  if (is_double) return FromField<double>(dtype, shape, proto.double_data);
  if (dtype == DType::kF32) return FromField<float>(dtype, shape, proto.float_data);
  if (dtype == DType::kI64) return FromField<int64_t>(dtype, shape, proto.int64_data);
  if (dtype == DType::kI32) return FromField<int32_t>(dtype, shape, proto.int32_data);
  if (SizeOf(dtype) == 1) return FromField<uint8_t>(dtype, shape, proto.int32_data);
  return FromField<uint16_t>(dtype, shape, proto.int32_data);
}

}  // namespace detfuse
