// The messages and fields of ONNX that the importer reads, under their names in `onnx.proto`.
// They are decoded here since libprotobuf's symbols would clash with those of a host's own copy.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace detfuse::onnx {

struct StringStringEntryProto {
  std::string key;
  std::string value;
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

  std::string name;
  int64_t data_type = 0;
  int64_t data_location = 0;
  std::optional<std::string_view> raw_data;
  std::vector<int64_t> dims;
  std::vector<float> float_data;
  std::vector<double> double_data;
  std::vector<int64_t> int32_data;
  std::vector<int64_t> int64_data;
  std::vector<StringStringEntryProto> external_data;
};

struct Dimension {
  int64_t dim_value = -1;
  std::string dim_param;
};

struct TensorShapeProto {
  std::vector<Dimension> dim;
};

struct TensorTypeProto {
  int64_t elem_type = 0;
  std::optional<TensorShapeProto> shape;
};

struct TypeProto {
  std::optional<TensorTypeProto> tensor_type;
};

struct ValueInfoProto {
  std::string name;
  std::optional<TypeProto> type;

  bool has_shape() const { return type && type->tensor_type && type->tensor_type->shape; }
};

struct AttributeProto;

struct NodeProto {
  std::string name;
  std::string op_type;
  std::string domain;
  std::string overload;
  std::vector<std::string> input;
  std::vector<std::string> output;
  std::vector<AttributeProto> attribute;
  int opset = 0;  // No field: that of the function that it was copied from, if there is one.
};

struct GraphProto {
  std::string name;
  std::vector<NodeProto> node;
  std::vector<TensorProto> initializer;
  std::vector<ValueInfoProto> input;
  std::vector<ValueInfoProto> output;
  std::vector<ValueInfoProto> value_info;
};

struct AttributeProto {
  enum AttributeType : int64_t { FLOAT = 1, INT, STRING, TENSOR, GRAPH, FLOATS, INTS };

  std::string name;
  std::string ref_attr_name;
  int64_t type = 0;
  float f = 0;
  int64_t i = 0;
  std::string s;
  TensorProto t;
  GraphProto g;
  std::vector<float> floats;
  std::vector<int64_t> ints;
};

struct OperatorSetIdProto {
  std::string domain;
  int64_t version = 0;
};

struct FunctionProto {
  std::string name;
  std::string domain;
  std::string overload;
  std::vector<std::string> input;
  std::vector<std::string> output;
  std::vector<AttributeProto> attribute_proto;
  std::vector<NodeProto> node;
  std::vector<OperatorSetIdProto> opset_import;
};

struct ModelProto {
  std::optional<GraphProto> graph;
  std::vector<FunctionProto> functions;
  std::vector<OperatorSetIdProto> opset_import;
};

/// None if the bytes are no protocol buffer, or nest too deeply. Raw data point into them.
std::optional<ModelProto> DecodeModel(std::string_view bytes);

}  // namespace detfuse::onnx
