#include "frontend/onnx/opaque.h"

#include "absl/strings/str_split.h"
#include "frontend/onnx/node.h"
#include "frontend/onnx/ops.h"

namespace detfuse {
namespace {

using Outlines = std::vector<Outline>;
using Extents = decltype(Outline::shape);

// A node whose first input is known.
struct Site {
  const onnx::NodeProto& proto;
  const std::vector<Node*>& inputs;
  Outline first = Outline::Of(inputs[0]->type);

  const Node* Input(size_t i) const { return i < inputs.size() ? inputs[i] : nullptr; }
  bool Names(size_t i) const { return i < inputs.size() && !proto.input()[i].empty(); }
  const onnx::AttributeProto* Attribute(const std::string& name) const {
    const auto found = std::ranges::find(proto.attribute(), name, &onnx::AttributeProto::name);
    return found == proto.attribute().end() ? nullptr : &*found;
  }
  int64_t Int(const std::string& name, int64_t fallback) const {
    return Attribute(name) ? Attribute(name)->i() : fallback;
  }
  std::optional<Ints> Axes(Ints axes) const {
    const StatusOr<Ints> normal = NormalAxes(std::move(axes), first.shape.size());
    return normal.ok() ? std::optional(*normal) : std::nullopt;
  }
  std::optional<Ints> AxesIn(size_t i) const {
    const std::optional<Shape> values = Input(i) ? KnownElements(*Input(i)) : std::nullopt;
    return values && IsConstant(*values) ? Axes(Evaluate(*values, {})) : std::nullopt;
  }
  // The length of a short list.
  std::optional<size_t> Length(size_t i) const {
    const int64_t length = Input(i) && Input(i)->type.rank() == 1
                               ? Input(i)->type.shape[0].constant().value_or(-1)
                               : -1;
    return length >= 0 && length <= kMaxRank ? std::optional<size_t>(length) : std::nullopt;
  }
};

Outlines Alike(Site& node) { return {node.first}; }
Outlines SameRank(Site& node) { return {{node.first.dtype, Extents(node.first.shape.size())}}; }

Outlines Gather(Site& node) {
  const std::optional<Ints> axis = node.Axes({node.Int("axis", 0)});
  if (!axis || !node.Input(1)) return {};
  const Shape& indices = node.Input(1)->type.shape;
  Extents& shape = node.first.shape;
  shape.insert(shape.erase(shape.begin() + axis->front()), indices.begin(), indices.end());
  return {node.first};
}

Outlines GatherElements(Site& node) {
  if (!node.Input(1)) return {};
  return {{node.first.dtype, Outline::Of(node.Input(1)->type).shape}};
}

Outlines GatherNd(Site& node) {
  if (!node.Input(1) || node.Input(1)->type.rank() == 0 || node.Int("batch_dims", 0) != 0)
    return {};
  const Shape& indices = node.Input(1)->type.shape;
  const int64_t depth = indices.back().constant().value_or(-1);
  Extents& shape = node.first.shape;
  if (depth < 0 || depth > std::ssize(shape)) return {};
  shape.insert(shape.erase(shape.begin(), shape.begin() + depth), indices.begin(),
               indices.end() - 1);
  return {node.first};
}

Outlines TopK(Site& node) {
  const std::optional<Ints> axis = node.Axes({node.Int("axis", -1)});
  if (!axis) return {};
  node.first.shape[axis->front()].reset();
  return {node.first, {DType::kI64, node.first.shape}};
}

Outlines Slice(Site& node) {
  const std::optional<Ints> axes = node.AxesIn(3);
  if (!axes) return SameRank(node);
  for (const int64_t axis : *axes) node.first.shape[axis].reset();
  return {node.first};
}

Outlines Reshape(Site& node) {
  if (!node.Length(1)) return {};
  const size_t least = node.proto.op_type() == "Expand" ? node.first.shape.size() : 0;
  return {{node.first.dtype, Extents(std::max(*node.Length(1), least))}};
}

Outlines Reduce(Site& node) {
  const bool picks = node.proto.op_type().starts_with("Arg");
  const std::optional<Ints> axes = picks           ? node.Axes({node.Int("axis", 0)})
                                   : node.Names(1) ? node.AxesIn(1)
                                   : node.Attribute("axes")
                                       ? node.Axes(node.Attribute("axes")->ints())
                                       : Ints();
  if (!axes || node.Int("noop_with_empty_axes", 0) != 0) return {};
  Outline result{picks ? DType::kI64 : node.first.dtype};
  for (int64_t axis = 0; axis < std::ssize(node.first.shape); ++axis) {
    if (!axes->empty() && std::ranges::count(*axes, axis) == 0) {
      result.shape.push_back(node.first.shape[axis]);
    } else if (node.Int("keepdims", 1) != 0) {
      result.shape.emplace_back(1);
    }
  }
  return {result};
}

using Rule = Outlines (*)(Site&);

std::map<std::string, Rule> MakeRules() {
  const std::pair<const char*, Rule> rows[] = {
      {"Celu Cos CumSum Elu Erf Gelu Hardmax LRN LayerNormalization LogSoftmax LpNormalization "
       "Mish Scatter ScatterElements ScatterND Selu Sign Sin Softplus Softsign",
       Alike},
      {"AveragePool Conv ConvTranspose MaxPool Pad Resize Tile", SameRank},
      {"ArgMax ArgMin ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
       Reduce},
      {"Expand Reshape", Reshape},
      {"Gather", Gather},
      {"GatherElements", GatherElements},
      {"GatherND", GatherNd},
      {"NonMaxSuppression", [](Site&) { return Outlines{{DType::kI64, {std::nullopt, Dim(3)}}}; }},
      {"NonZero",
       [](Site& node) {
         const Dim rank = std::max<int64_t>(node.first.shape.size(), 1);
         return Outlines{{DType::kI64, {rank, std::nullopt}}};
       }},
      {"Range", [](Site& node) { return Outlines{{node.first.dtype, Extents(1)}}; }},
      {"Slice", Slice},
      {"TopK", TopK}};
  std::map<std::string, Rule> rules;
  for (const auto& [names, rule] : rows) {
    for (const auto name : absl::StrSplit(names, ' ')) rules[Cat(name)] = rule;
  }
  return rules;
}

}  // namespace

std::vector<Outline> OutlineResults(const onnx::NodeProto& proto,
                                    const std::vector<Node*>& inputs) {
  static const std::map<std::string, Rule> rules = MakeRules();
  const auto rule = rules.find(OperatorOf(proto));
  if (rule == rules.end() || inputs.empty() || inputs[0] == nullptr) return {};
  Site node{proto, inputs};
  return rule->second(node);
}

}  // namespace detfuse
