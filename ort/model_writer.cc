// The numbers are those of the fields in `onnx.proto`.
#include "ort/model_writer.h"

#include <algorithm>
#include <map>
#include <protozero/pbf_writer.hpp>

namespace detfuse::ort {
namespace {

using Writer = protozero::pbf_writer;

void WriteGraph(Writer out, Ort::ConstGraph graph, bool outermost);

void WriteTensor(Writer out, const std::string& name, Ort::ConstValue value) {
  const auto type = value.GetTensorTypeAndShapeInfo();
  for (const int64_t extent : type.GetShape()) out.add_int64(1, extent);
  out.add_int32(2, type.GetElementType());
  out.add_string(8, name);
  if (type.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING && type.GetElementCount() > 0)
    out.add_bytes(9, static_cast<const char*>(value.GetTensorRawData()),
                  value.GetTensorSizeInBytes());
}

// The interface of 1.23 does not tell a scalar from a tensor of unknown rank, so neither gets a
// shape. A run is held only to the extents of the inputs. The others are hints, often from one
// traced run.
void WriteValue(Writer out, Ort::ConstValueInfo value) {
  out.add_string(1, value.GetName());
  const OrtTypeInfo* raw = nullptr;
  if (!Ort::Status(Ort::GetApi().GetValueInfoTypeInfo(value, &raw)).IsOK() || raw == nullptr)
    return;
  const Ort::ConstTypeInfo info(raw);
  if (info.GetONNXType() != ONNX_TYPE_TENSOR) return;
  Writer type(out, 2), tensor(type, 1);
  tensor.add_int32(1, info.GetTensorTypeAndShapeInfo().GetElementType());
  Writer shape(tensor, 2);  // An empty message is not written.
  for (const int64_t extent : info.GetTensorTypeAndShapeInfo().GetShape())
    Writer(shape, 1).add_int64(1, value.IsRequiredGraphInput() ? extent : -1);
}

template <class T>
T ValueOf(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <class T>
std::vector<T> ListOf(Ort::ConstOpAttr attribute) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  return values;
}

// One of another type has a name alone, and so bars its node.
void WriteAttribute(Writer out, Ort::ConstOpAttr attribute) {
  out.add_string(1, attribute.GetName());
  switch (attribute.GetType()) {
    case ORT_OP_ATTR_FLOAT:
      out.add_float(2, ValueOf<float>(attribute));
      return out.add_int32(20, 1);
    case ORT_OP_ATTR_INT:
      out.add_int64(3, ValueOf<int64_t>(attribute));
      return out.add_int32(20, 2);
    case ORT_OP_ATTR_STRING:
      out.add_string(4, ValueOf<std::string>(attribute));
      return out.add_int32(20, 3);
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value tensor(nullptr);
      if (!attribute.GetTensorAttributeAsOrtValue(tensor).IsOK()) return;
      WriteTensor({out, 5}, "", tensor.GetConst());
      return out.add_int32(20, 4);
    }
    case ORT_OP_ATTR_FLOATS:
      for (const float value : ListOf<float>(attribute)) out.add_float(7, value);
      return out.add_int32(20, 6);
    case ORT_OP_ATTR_INTS:
      for (const int64_t value : ListOf<int64_t>(attribute)) out.add_int64(8, value);
      return out.add_int32(20, 7);
    default:
      return;
  }
}

// ONNX Runtime runs even a node whose results nothing reads, but a fused node would not give them.
bool IsUnread(Ort::ConstNode node) {
  return std::ranges::none_of(node.GetOutputs(), [](const auto& value) {
    return value && (value.IsGraphOutput() || !value.GetConsumers().empty());
  });
}

// Whether ONNX Runtime pads or averages this window in a way of its own, which must not change.
bool HasOwnWindow(Ort::ConstNode node) {
  std::map<std::string, int64_t> most;  // The largest of each attribute's numbers.
  int64_t narrowest = 1;
  bool same = false;
  for (const Ort::ConstOpAttr& attribute : node.GetAttributes()) {
    const std::string name = attribute.GetName();
    if (name == "auto_pad" && attribute.GetType() == ORT_OP_ATTR_STRING)
      same = ValueOf<std::string>(attribute).starts_with("SAME");
    if (attribute.GetType() == ORT_OP_ATTR_INT) most[name] = ValueOf<int64_t>(attribute);
    if (attribute.GetType() != ORT_OP_ATTR_INTS) continue;
    const std::vector<int64_t> values = ListOf<int64_t>(attribute);
    if (!values.empty()) most[name] = std::ranges::max(values);
    if (!values.empty() && name == "kernel_shape") narrowest = std::ranges::min(values);
  }
  const std::string op = node.GetOperatorType();
  return (same &&
          (most["strides"] >= narrowest + 3 || (op.ends_with("Pool") && most["dilations"] > 1))) ||
         (op == "AveragePool" && node.GetSinceVersion() < 19 && most["ceil_mode"] != 0 &&
          most["count_include_pad"] != 0);
}

// A node that must stay goes in a domain that says why, where no operator is known.
std::string DomainOf(Ort::ConstNode node, bool outermost) {
  return !node.GetEpName().empty()     ? node.GetEpName()
         : outermost && IsUnread(node) ? "unread"
         : HasOwnWindow(node)          ? "onnxruntime"
                                       : node.GetDomain();
}

void WriteNode(Writer out, Ort::ConstNode node, bool outermost) {
  for (const auto& value : node.GetInputs()) out.add_string(1, value ? value.GetName() : "");
  for (const auto& value : node.GetOutputs()) out.add_string(2, value ? value.GetName() : "");
  out.add_string(3, node.GetName());
  out.add_string(4, node.GetOperatorType());
  for (const Ort::ConstOpAttr& attribute : node.GetAttributes()) {
    if (attribute.GetType() != ORT_OP_ATTR_GRAPH) WriteAttribute({out, 5}, attribute);
  }
  for (const auto& [name, subgraph] : node.GetSubgraphs()) {
    Writer attribute(out, 5);
    attribute.add_string(1, name);
    WriteGraph({attribute, 6}, Ort::ConstGraph(subgraph), false);
    attribute.add_int32(20, 5);
  }
  out.add_string(7, DomainOf(node, outermost));
}

void WriteGraph(Writer out, Ort::ConstGraph graph, bool outermost) {
  out.add_string(2, graph.GetName());
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    WriteNode({out, 1}, node, outermost);
    for (const Ort::ConstValueInfo& value : node.GetOutputs()) {
      if (outermost && value && !value.IsGraphOutput())
        WriteValue({out, IsUnread(node) ? 12u : 13u}, value);
    }
  }
  for (const Ort::ConstValueInfo& weight : graph.GetInitializers()) {
    if (!weight.IsConstantInitializer()) continue;
    Ort::ConstValue value;
    Ort::ThrowOnError(weight.GetInitializer(value));
    WriteTensor({out, 5}, weight.GetName(), value);
  }
  for (const Ort::ConstValueInfo& value : graph.GetInputs()) WriteValue({out, 11}, value);
  for (const Ort::ConstValueInfo& value : graph.GetOutputs()) WriteValue({out, 12}, value);
}

}  // namespace

std::string WriteModel(Ort::ConstGraph graph) {
  std::string bytes;
  Writer out(bytes);
  WriteGraph({out, 7}, graph, true);
  for (const auto& [domain, version] : graph.GetOperatorSets()) {
    Writer opset(out, 8);
    opset.add_string(1, domain);
    opset.add_int64(2, version);
  }
  return bytes;
}

}  // namespace detfuse::ort
