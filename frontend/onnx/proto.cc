#include "frontend/onnx/proto.h"

#include <protozero/pbf_reader.hpp>

namespace detfuse::onnx {
namespace {

using Wire = protozero::pbf_wire_type;

// Reads one message. As in any protocol buffer, a field of an unknown number or type is skipped.
class Decoder {
 public:
  Decoder(protozero::data_view bytes, int depth) : in_(bytes), depth_(depth) {
    constexpr int kMaxDepth = 100;
    if (depth > kMaxDepth) throw protozero::exception();
  }

  template <class Message>
  void Decode(Message& message) {
    while (in_.next()) {
      if (!Field(message)) in_.skip();
    }
  }

 private:
  bool Field(StringStringEntryProto& m) { return At(1, m.key) || At(2, m.value); }
  bool Field(Dimension& m) { return At(1, m.dim_value) || At(2, m.dim_param); }
  bool Field(TensorShapeProto& m) { return At(1, m.dim); }
  bool Field(TensorTypeProto& m) { return At(1, m.elem_type) || At(2, m.shape); }
  bool Field(TypeProto& m) { return At(1, m.tensor_type); }
  bool Field(ValueInfoProto& m) { return At(1, m.name) || At(2, m.type); }
  bool Field(OperatorSetIdProto& m) { return At(1, m.domain) || At(2, m.version); }
  bool Field(ModelProto& m) {
    return At(7, m.graph) || At(8, m.opset_import) || At(25, m.functions);
  }
  bool Field(FunctionProto& m) {
    return At(1, m.name) || At(4, m.input) || At(5, m.output) || At(7, m.node) ||
           At(9, m.opset_import) || At(10, m.domain) || At(11, m.attribute_proto) ||
           At(13, m.overload);
  }
  bool Field(TensorProto& m) {
    return At(1, m.dims) || At(2, m.data_type) || At(4, m.float_data) || At(5, m.int32_data) ||
           At(7, m.int64_data) || At(8, m.name) || At(9, m.raw_data) || At(10, m.double_data) ||
           At(13, m.external_data) || At(14, m.data_location);
  }
  bool Field(NodeProto& m) {
    return At(1, m.input) || At(2, m.output) || At(3, m.name) || At(4, m.op_type) ||
           At(5, m.attribute) || At(7, m.domain) || At(8, m.overload);
  }
  bool Field(GraphProto& m) {
    return At(1, m.node) || At(2, m.name) || At(5, m.initializer) || At(11, m.input) ||
           At(12, m.output) || At(13, m.value_info);
  }
  bool Field(AttributeProto& m) {
    return At(1, m.name) || At(2, m.f) || At(3, m.i) || At(4, m.s) || At(5, m.t) || At(6, m.g) ||
           At(7, m.floats) || At(8, m.ints) || At(20, m.type) || At(21, m.ref_attr_name);
  }

  template <class T>
  bool Holds() const {
    return in_.has_wire_type(std::is_same_v<T, float>    ? Wire::fixed32
                             : std::is_same_v<T, double> ? Wire::fixed64
                             : std::is_integral_v<T>     ? Wire::varint
                                                         : Wire::length_delimited);
  }

  template <class T>
  bool At(uint32_t number, T& field) {
    if (in_.tag() != number || !Holds<T>()) return false;
    Read(field);
    return true;
  }

  template <class T>
  bool At(uint32_t number, std::optional<T>& field) {
    return in_.tag() == number && Holds<T>() && At(number, field ? *field : field.emplace());
  }

  template <class T>
  bool At(uint32_t number, std::vector<T>& list) {
    if (in_.tag() != number) return false;
    const auto append = [&](const auto& packed) {
      for (const auto& value : packed) list.push_back(value);
    };
    if (Holds<T>()) {
      Read(list.emplace_back());
    } else if (!in_.has_wire_type(Wire::length_delimited)) {
      return false;
    } else if constexpr (std::is_same_v<T, float>) {
      append(in_.get_packed_float());
    } else if constexpr (std::is_same_v<T, double>) {
      append(in_.get_packed_double());
    } else if constexpr (std::is_integral_v<T>) {
      append(in_.get_packed_int64());
    }
    return true;
  }

  void Read(int64_t& value) { value = in_.get_int64(); }
  void Read(float& value) { value = in_.get_float(); }
  void Read(double& value) { value = in_.get_double(); }
  void Read(std::string& value) { value = in_.get_string(); }
  void Read(std::string_view& value) {
    const protozero::data_view bytes = in_.get_view();
    value = {bytes.data(), bytes.size()};
  }
  template <class Message>
  void Read(Message& message) {
    Decoder(in_.get_view(), depth_ + 1).Decode(message);
  }

  protozero::pbf_reader in_;
  int depth_;
};

}  // namespace

std::optional<ModelProto> DecodeModel(std::string_view bytes) try {
  ModelProto model;
  Decoder({bytes.data(), bytes.size()}, 0).Decode(model);
  return model;
} catch (const protozero::exception&) {
  return std::nullopt;
}

}  // namespace detfuse::onnx
