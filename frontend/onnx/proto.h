// The messages and fields of ONNX that the importer reads, under their names in `onnx.proto`.
// They are decoded here since libprotobuf's symbols would clash with those of a host's own copy.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace detfuse::onnx {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names.
#define DETFUSE_FIELD(Type, name)                         \
  std::optional<Type> name##_;                            \
  bool has_##name() const { return name##_.has_value(); } \
  const Type& name() const {                              \
    static const Type absent{};                           \
    return name##_ ? *name##_ : absent;                   \
  }
#define DETFUSE_LIST(Type, name)                                               \
  std::vector<Type> name##_;                                                   \
  template <class List = std::vector<Type>> /* Type may be incomplete here. */ \
  int name##_size() const {                                                    \
    return static_cast<const List&>(name##_).size();                           \
  }                                                                            \
  const std::vector<Type>& name() const { return name##_; }
// NOLINTEND(bugprone-macro-parentheses)

struct StringStringEntryProto {
  DETFUSE_FIELD(std::string, key)
  DETFUSE_FIELD(std::string, value)
};

struct TensorProto {
  enum DataType {
    FLOAT = 1,
    UINT8,
    INT8,
    INT32 = 6,
    INT64,
    BOOL = 9,
    FLOAT16,
    DOUBLE,
    BFLOAT16 = 16
  };
  enum DataLocation { EXTERNAL = 1 };

  DETFUSE_FIELD(std::string, name)
  DETFUSE_FIELD(int64_t, data_type)
  DETFUSE_FIELD(int64_t, data_location)
  DETFUSE_FIELD(std::string_view, raw_data)
  DETFUSE_LIST(int64_t, dims)
  DETFUSE_LIST(float, float_data)
  DETFUSE_LIST(double, double_data)
  DETFUSE_LIST(int64_t, int32_data)
  DETFUSE_LIST(int64_t, int64_data)
  DETFUSE_LIST(StringStringEntryProto, external_data)
};

struct Dimension {
  DETFUSE_FIELD(int64_t, dim_value)
  DETFUSE_FIELD(std::string, dim_param)
};

struct TensorShapeProto {
  DETFUSE_LIST(Dimension, dim)
};

struct TensorTypeProto {
  DETFUSE_FIELD(int64_t, elem_type)
  DETFUSE_FIELD(TensorShapeProto, shape)
};

struct TypeProto {
  DETFUSE_FIELD(TensorTypeProto, tensor_type)
};

struct ValueInfoProto {
  DETFUSE_FIELD(std::string, name)
  DETFUSE_FIELD(TypeProto, type)
};

struct AttributeProto;

struct NodeProto {
  DETFUSE_FIELD(std::string, name)
  DETFUSE_FIELD(std::string, op_type)
  DETFUSE_FIELD(std::string, domain)
  DETFUSE_LIST(std::string, input)
  DETFUSE_LIST(std::string, output)
  DETFUSE_LIST(AttributeProto, attribute)
};

struct GraphProto {
  DETFUSE_FIELD(std::string, name)
  DETFUSE_LIST(NodeProto, node)
  DETFUSE_LIST(TensorProto, initializer)
  DETFUSE_LIST(ValueInfoProto, input)
  DETFUSE_LIST(ValueInfoProto, output)
  DETFUSE_LIST(ValueInfoProto, value_info)
};

struct AttributeProto {
  enum AttributeType { FLOAT = 1, INT, STRING, TENSOR, GRAPH, FLOATS, INTS };

  DETFUSE_FIELD(std::string, name)
  DETFUSE_FIELD(int64_t, type)
  DETFUSE_FIELD(float, f)
  DETFUSE_FIELD(int64_t, i)
  DETFUSE_FIELD(std::string, s)
  DETFUSE_FIELD(TensorProto, t)
  DETFUSE_FIELD(GraphProto, g)
  DETFUSE_LIST(float, floats)
  DETFUSE_LIST(int64_t, ints)
};

struct OperatorSetIdProto {
  DETFUSE_FIELD(std::string, domain)
  DETFUSE_FIELD(int64_t, version)
};

struct ModelProto {
  DETFUSE_FIELD(GraphProto, graph)
  DETFUSE_LIST(OperatorSetIdProto, opset_import)
};

#undef DETFUSE_FIELD
#undef DETFUSE_LIST

/// None if the bytes are no protocol buffer, or nest too deeply. Raw data point into them.
std::optional<ModelProto> DecodeModel(std::string_view bytes);

}  // namespace detfuse::onnx
