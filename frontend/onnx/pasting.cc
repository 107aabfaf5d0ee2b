// The body is imported once, apart from the graph, with symbols for the corners of its box. It must
// then be one resize of the mask, views, and zeros. Those tell where the mask lands, as expressions
// of the corners, which are held to where `paste_masks` puts it.
#include "frontend/onnx/pasting.h"

#include <random>

#include "ops/masks.h"
#include "ops/view_builder.h"

namespace detfuse {
namespace {

// Symbols are not negative, so a corner is its symbol less this.
constexpr int64_t kCornerOffset = 1 << 24;

// Along one axis: the mask is resized to `size`, starts at `origin`, and shows from `low` to
// `high`.
struct Placement {
  Dim size, origin, low, high;
};
using Placements = std::array<Placement, 2>;

bool IsZeros(const Node& value) {
  NodeSet seen;
  bool zeros = true;
  WalkBack({&value}, [&](const Node* node) {
    if (node->is(OpKind::kView)) return seen.insert(node).second;
    const std::optional<Shape> values = KnownElements(*node);
    zeros &= values && *values == Shape(values->size());
    return false;
  });
  return zeros;
}

// Whether it is a matrix, but for leading axes of extent 1.
bool IsPlane(const Shape& shape) {
  return shape.size() >= 2 && Product({shape.begin(), shape.end() - 2}) == 1;
}

const Node& BehindUnitAxes(const Node& node) {
  const bool keeps_plane = node.is(op::kReshape, op::kExpand) && IsPlane(node.data().type.shape) &&
                           IsPlane(node.type.shape) &&
                           std::equal(node.type.shape.end() - 2, node.type.shape.end(),
                                      node.data().type.shape.end() - 2);
  return keeps_plane ? BehindUnitAxes(node.data()) : node;
}

std::optional<Placements> Follow(const Node& value, const Node* mask) {
  const Node& node = BehindUnitAxes(value);
  const Shape& shape = node.type.shape;
  if (!IsPlane(shape)) return std::nullopt;
  if (node.is(op::kResize)) {
    if (&BehindUnitAxes(node.data()) != mask || !node.get(attr::kScales).empty() ||
        node.get(attr::kResizeMode) != sampling::Rule::kLinear ||
        node.get(attr::kCoordinates) != sampling::Coordinates::kHalfPixel)
      return std::nullopt;
    const Dim &height = shape.end()[-2], &width = shape.back();
    return Placements{{{height, 0, 0, height}, {width, 0, 0, width}}};
  }
  if (!node.is(op::kSlice, op::kConcat)) return std::nullopt;
  const int64_t along = node.get(attr::kAxis), axis = along - (node.type.rank() - 2);
  const auto varies = [](const Node* piece) { return !IsZeros(*piece); };
  if (axis < 0 || std::ranges::count_if(node.operands, varies) != 1 ||
      (node.is(op::kSlice) && node.get(attr::kStep) != 1))
    return std::nullopt;
  Dim shift = node.is(op::kSlice) ? node.get(attr::kStart) * -1 : 0;
  auto piece = node.operands.begin();
  for (; !varies(*piece); ++piece) shift = shift + (*piece)->type.shape[along];
  std::optional<Placements> placements = Follow(**piece, mask);
  if (!placements) return std::nullopt;
  auto& [size, origin, low, high] = (*placements)[axis];
  origin = origin + shift;
  low = Max(low + shift, 0);
  high = Min(high + shift, shape[along]);
  return placements;
}

// The expressions are linear between a few breaks, so they are tried near each edge and at every
// scale. `corners` are the symbols of x1, y1, x2 and y2.
bool LandsInBox(const Placements& placements, const Shape& got, const Shape& image,
                const Shape& corners) {
  constexpr int kTrials = 400;
  std::set<std::string> symbols = SymbolsOf(got);
  symbols.merge(SymbolsOf(image));
  for (const auto& [size, origin, low, high] : placements)
    symbols.merge(SymbolsOf({size, origin, low, high}));
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): a file must always import alike.
  const auto any = [&] {
    const int64_t scale = int64_t{2} << random() % 16;
    return static_cast<int64_t>(random()) % scale;
  };
  for (int trial = 0; trial < kTrials; ++trial) {
    Bindings sizes;
    for (const std::string& symbol : symbols) sizes[symbol] = 1 + any();
    const Ints extents = Evaluate(image, sizes);
    Ints box(4);
    for (int i = 0; i < 4; ++i) {
      const int64_t near[] = {0, extents[1 - i % 2], box[i % 2]};
      box[i] = near[random() % 3];
      box[i] += random() % 2 == 0 ? 1 : -1;
      box[i] += random() % 2 == 0 ? any() : 0;
      box[i] -= random() % 2 == 0 ? any() : 0;
      sizes[Cat(corners[i])] = box[i] + kCornerOffset;
    }
    for (const int axis : {0, 1}) {
      const auto& [size, origin, low, high] = placements[axis];
      const int64_t first = box[1 - axis], end = box[3 - axis] + 1;
      const Ints wanted = {end - first, first, std::max<int64_t>(first, 0),
                           std::min(end, extents[axis])};
      const Ints found = Evaluate({size, origin, low, high}, sizes);
      const bool both_empty = wanted[2] >= wanted[3] && found[2] >= found[3];
      if (got[axis].Evaluate(sizes) != extents[axis] || (!both_empty && found != wanted))
        return false;
    }
  }
  return true;
}

class Body {
 public:
  Body(const Import& loop, const std::function<StatusOr<Node*>(const std::string&)>& outer)
      : proto_(loop.proto.attribute[0].g),
        outer_(outer),
        state_{loop.opset, false, Builder(graph_), loop.state.tensors, loop.state.symbols} {}

  // Whether each turn goes on, and appends its mask in an image of this height and width.
  bool Pastes(const Shape& image) {
    if (proto_.input.size() != 3 || proto_.output.size() != 2) return false;
    values_[proto_.input[1].name] = state_.builder.Constant(Tensor::Integers({1}, {}));
    for (const onnx::TensorProto& tensor : proto_.initializer)
      values_[tensor.name] = state_.Constant(tensor);
    const onnx::NodeProto* append = nullptr;
    for (const onnx::NodeProto& node : proto_.node) {
      if (node.output == std::vector{proto_.output[1].name}) {
        append = &node;
      } else if (!Add(node).ok()) {
        return false;
      }
    }
    const Node* goes_on = Find(proto_.output[0].name).value_or(nullptr);
    if (!goes_on || KnownElements(*goes_on) != Shape{1} || !masks || !boxes ||
        !IsAlongFirstAxis(append, "Concat") || append->input[0] != proto_.input[2].name)
      return false;
    const Node* pasted = Find(append->input[1]).value_or(nullptr);
    const std::optional<Placements> placements =
        pasted && pasted->type.rank() == 3 ? Follow(*pasted, mask_) : std::nullopt;
    return placements &&
           LandsInBox(*placements, {pasted->type.shape[1], pasted->type.shape[2]}, image, corners_);
  }

  Node *masks = nullptr, *boxes = nullptr;  // Of the graph. Each turn takes a row of both.

 private:
  bool IsAlongFirstAxis(const onnx::NodeProto* node, std::string_view op) {
    return node && OperatorOf(*node) == op && node->input.size() == 2 && node->output.size() == 1 &&
           Import(*node, {}, state_).Int("axis", 0) == 0;
  }

  StatusOr<Node*> Find(const std::string& name) {
    if (name.empty()) return nullptr;
    if (values_.contains(name)) return values_.at(name);
    return Contains(proto_.input, name, &onnx::ValueInfoProto::name) ? InvalidArgumentError("")
                                                                     : outer_(name);
  }

  StatusOr<Node*> TakeRow(const std::string& name) {
    ASSIGN_OR_RETURN(Node * all, values_.contains(name) ? InvalidArgumentError("") : Find(name));
    Node*& role = all && IsFloat(all->type.dtype) ? masks : boxes;
    if (!all || all->type.rank() < 2 || std::exchange(role, all)) return InvalidArgumentError("");
    const Type row{all->type.dtype, {all->type.shape.begin() + 1, all->type.shape.end()}};
    if (all == masks) {
      ASSIGN_OR_RETURN(mask_, state_.builder.Opaque({}, row));
      return mask_;
    }
    while (corners_.size() < 4) corners_.push_back(state_.NewSymbol("corner"));
    return state_.extents.Make(ListOf(corners_, [](const Dim& it) { return it - kCornerOffset; }),
                               row.shape, row.dtype);
  }

  Status Add(const onnx::NodeProto& node) {
    if (IsAlongFirstAxis(&node, "Gather") && node.input[1] == proto_.input[0].name)
      return (values_[node.output[0]] = TakeRow(node.input[0])).status();
    const auto rule = AllOnnxRules().find(OperatorOf(node));
    if (rule == AllOnnxRules().end() || !rule->second.build) return InvalidArgumentError("");
    ASSIGN_OR_RETURN(const auto inputs, TryListOf(node.input, std::bind_front(&Body::Find, this)));
    ASSIGN_OR_RETURN(const auto results, ImportNode(node, inputs, state_));
    for (size_t i = 0; i < std::min(results.size(), node.output.size()); ++i)
      values_[node.output[i]] = results[i];
    return {};
  }

  const onnx::GraphProto& proto_;
  const std::function<StatusOr<Node*>(const std::string&)>& outer_;
  Graph graph_;
  ImportState state_;
  absl::flat_hash_map<std::string, StatusOr<Node*>> values_;
  Node* mask_ = nullptr;
  Shape corners_;
};

}  // namespace

StatusOr<Node*> ImportPasting(const Import& loop,
                              const std::function<StatusOr<Node*>(const std::string&)>& outer) {
  constexpr size_t kMaxNodes = 400;
  Status refusal =
      InvalidArgumentError("it is supported only as the loop in which torchvision pastes masks");
  if (loop.proto.attribute.size() != 1 || loop.proto.attribute[0].g.node.size() > kMaxNodes ||
      loop.inputs.size() != 3 || !loop.inputs[0] || !loop.inputs[2] || loop.rank(2) != 3 ||
      loop.shape(2)[0] != 0 || (loop.inputs[1] && KnownElements(*loop.inputs[1]) != Shape{1}))
    return refusal;
  const Shape image = {loop.shape(2)[1], loop.shape(2)[2]};
  Body body(loop, outer);
  if (!body.Pastes(image)) return refusal;
  const Shape& shape = body.masks->type.shape;
  if (KnownElements(*loop.inputs[0]) != Shape{shape[0]} ||
      body.masks->type.dtype != loop.inputs[2]->type.dtype)
    return refusal;
  ASSIGN_OR_RETURN(Node * masks,
                   loop.Reshape(body.masks, {shape[0], shape.end()[-2], shape.back()}));
  return loop.Add(op::kPasteMasks, {masks, body.boxes}, {{attr::kShape, image}});
}

}  // namespace detfuse
