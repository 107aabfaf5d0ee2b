// The numbers are those of the fields in `onnx.proto`.
#include "ort/model_writer.h"

#include <algorithm>
#include <protozero/pbf_writer.hpp>
#include <set>

namespace detfuse::ort {
namespace {

using Writer = protozero::pbf_writer;

void WriteGraph(Writer& out, Ort::ConstGraph graph, bool outermost);

// With `lent`, the elements are an external file of the tensor's name.
void WriteTensor(Writer out, const std::string& name, Ort::ConstValue value,
                 WholeModel* lent = nullptr) {
  const auto type = value.GetTensorTypeAndShapeInfo();
  for (const int64_t extent : type.GetShape()) out.add_int64(1, extent);
  out.add_int32(2, type.GetElementType());
  out.add_string(8, name);
  if (type.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING || type.GetElementCount() == 0)
    return;
  const std::string_view bytes(static_cast<const char*>(value.GetTensorRawData()),
                               value.GetTensorSizeInBytes());
  if (!lent) return out.add_bytes(9, bytes.data(), bytes.size());
  lent->files[name] = bytes;
  out.add_int32(14, 1);
  Writer entry(out, 13);
  entry.add_string(1, "location");
  entry.add_string(2, name);
}

void WriteWeight(Writer& graph, Ort::ConstValueInfo weight, WholeModel* lent = nullptr) {
  Ort::ConstValue value;
  Ort::ThrowOnError(weight.GetInitializer(value));
  WriteTensor({graph, 5}, weight.GetName(), value, lent);
}

// A run is held only to the extents of the inputs. The others are hints, often from one traced run.
void WriteValue(Writer out, Ort::ConstValueInfo value) {
  out.add_string(1, value.GetName());
  const OrtTypeInfo* raw = nullptr;
  if (!Ort::Status(Ort::GetApi().GetValueInfoTypeInfo(value, &raw)).IsOK() || raw == nullptr)
    return;
  const Ort::ConstTypeInfo info(raw);
  if (info.GetONNXType() != ONNX_TYPE_TENSOR) return;
  Writer type(out, 2), tensor(type, 1);
  tensor.add_int32(1, info.GetTensorTypeAndShapeInfo().GetElementType());
  if (!info.GetTensorTypeAndShapeInfo().HasShape()) return;
  const bool held = value.IsRequiredGraphInput() || value.IsOptionalGraphInput();
  std::string bytes;
  Writer shape(bytes);
  for (const int64_t extent : info.GetTensorTypeAndShapeInfo().GetShape())
    Writer(shape, 1).add_int64(1, held ? extent : -1);
  tensor.add_message(2, bytes);  // A nested writer would leave out a scalar's.
}

template <class T>
T ValueOf(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <class T>
std::vector<T> ValuesOf(Ort::ConstOpAttr attribute) {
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
      for (const float value : ValuesOf<float>(attribute)) out.add_float(7, value);
      return out.add_int32(20, 6);
    case ORT_OP_ATTR_INTS:
      for (const int64_t value : ValuesOf<int64_t>(attribute)) out.add_int64(8, value);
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

// A node that must stay goes in a domain that says why, where no operator is known.
std::string DomainOf(Ort::ConstNode node, bool outermost) {
  return !node.GetEpName().empty()     ? node.GetEpName()
         : outermost && IsUnread(node) ? "unread"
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
    attribute.add_int32(20, 5);
    Writer body(attribute, 6);
    WriteGraph(body, Ort::ConstGraph(subgraph), false);
  }
  out.add_string(7, DomainOf(node, outermost));
}

void WriteGraph(Writer& out, Ort::ConstGraph graph, bool outermost) {
  out.add_string(2, graph.GetName());
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    WriteNode({out, 1}, node, outermost);
    for (const Ort::ConstValueInfo& value : node.GetOutputs()) {
      if (outermost && value && !value.IsGraphOutput())
        WriteValue({out, IsUnread(node) ? 12u : 13u}, value);
    }
  }
  for (const Ort::ConstValueInfo& weight : graph.GetInitializers()) {
    if (!outermost && weight.IsConstantInitializer()) WriteWeight(out, weight);
  }
  for (const Ort::ConstValueInfo& value : graph.GetInputs()) {
    if (!value.IsConstantInitializer()) WriteValue({out, 11}, value);
  }
  for (const Ort::ConstValueInfo& value : graph.GetOutputs()) WriteValue({out, 12}, value);
}

// With the versions of `graph`, and what `fill` writes as its graph.
template <class Fill>
std::string ModelLike(Ort::ConstGraph graph, const Fill& fill) {
  constexpr int64_t kFirstWithUnlistedWeights = 4;
  std::string bytes;
  Writer out(bytes);
  out.add_int64(1, std::max(graph.GetOnnxIRVersion(), kFirstWithUnlistedWeights));
  for (const auto& [domain, version] : graph.GetOperatorSets()) {
    Writer opset(out, 8);
    opset.add_string(1, domain);
    opset.add_int64(2, version);
  }
  {
    Writer body(out, 7);
    fill(body);
  }
  return bytes;
}

}  // namespace

bool IsReplaceableWeight(Ort::ConstValueInfo value) {
  static const std::set<std::string> kReaders = {"BatchNormalization", "Conv", "ConvTranspose",
                                                 "DeformConv",         "Gemm", "MatMul"};
  if (!value || !value.IsOptionalGraphInput() || value.IsGraphOutput()) return false;
  const auto type = value.TypeInfo().GetTensorTypeAndShapeInfo();
  return type.HasShape() && std::ranges::count(type.GetShape(), -1) == 0 &&
         std::ranges::all_of(value.GetConsumers(), [](const auto& use) {
           return use.index > 0 && kReaders.contains(use.node.GetOperatorType());
         });
}

WholeModel WriteModel(Ort::ConstGraph graph, bool cpu) {
  WholeModel model;
  model.bytes = ModelLike(graph, [&](Writer& out) {
    WriteGraph(out, graph, true);
    for (const Ort::ConstValueInfo& weight : graph.GetInitializers()) {
      if (weight.IsConstantInitializer() || (cpu && IsReplaceableWeight(weight)))
        WriteWeight(out, weight, &model);
    }
  });
  size_t size = model.bytes.size();
  for (const auto& [name, bytes] : model.files) size += bytes.size();
  // A part's second session takes its weights in one message.
  if (size > INT32_MAX) throw std::length_error("the model is past ONNX's limit of 2 GiB");
  return model;
}

std::string WritePart(Ort::ConstGraph graph, const std::vector<Ort::ConstNode>& nodes,
                      const std::vector<std::string>& outputs) {
  return ModelLike(graph, [&](Writer& out) {
    out.add_string(2, "part");
    std::set<std::string> known;
    for (const Ort::ConstNode& node : nodes) {
      for (const Ort::ConstValueInfo& value : node.GetInputs()) {
        if (value && value.IsConstantInitializer()) known.insert(value.GetName());
      }
    }
    for (const Ort::ConstNode& node : nodes) {
      WriteNode({out, 1}, node, false);
      for (const auto& values : {node.GetInputs(), node.GetImplicitInputs()}) {
        for (const Ort::ConstValueInfo& value : values) {
          if (!value || !known.insert(value.GetName()).second) continue;
          value.IsConstantInitializer() ? WriteWeight(out, value) : WriteValue({out, 11}, value);
        }
      }
      for (const auto& value : node.GetOutputs()) known.insert(value ? value.GetName() : "");
    }
    for (const std::string& name : outputs) Writer(out, 12).add_string(1, name);
  });
}

// The fields of a repeated message merge.
void AppendWeight(std::string& model, const std::string& name, Ort::ConstValue value) {
  Writer out(model), graph(out, 7);
  WriteTensor({graph, 5}, name, value);
}

}  // namespace detfuse::ort
