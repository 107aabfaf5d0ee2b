#include "frontend/pixels.h"

#include <array>

#include "ir/verifier.h"
#include "ops/ops.h"
#include "ops/view_builder.h"
#include "passes/extractor.h"

namespace detfuse {
namespace {

using enum Pixels::Fit;
using Sides = std::array<Dim, 2>;  // Height and width.

constexpr char kSource[] = "pixels";
constexpr std::string_view kSideNames[] = {"height", "width"};

bool CouldBeImage(const Node& input) {
  return IsFloat(input.type.dtype) && (input.type.rank() == 3 || input.type.rank() == 4);
}

bool HasChannelsLast(const Shape& shape) {
  const auto counts_colours = [](const Dim& extent) { return extent == 1 || extent == 3; };
  return counts_colours(shape.back()) && !counts_colours(shape.end()[-3]);
}

// Its extents as those of a map.
Shape AsMap(Shape shape) {
  if (HasChannelsLast(shape)) std::rotate(shape.end() - 3, shape.end() - 1, shape.end());
  if (shape.size() == 3) shape.insert(shape.begin(), 1);
  return shape;
}

StatusOr<Node*> FindImage(Graph& graph, const std::string& name) {
  std::vector<Node*> found;
  for (Node& node : graph.nodes) {
    if (node.is(OpKind::kInput) && (name.empty() ? CouldBeImage(node) : node.name == name))
      found.push_back(&node);
  }
  if (found.empty() && !name.empty()) return UnknownInput(graph.InputPorts(), name);
  if (found.empty() || !CouldBeImage(*found[0])) {
    return InvalidArgumentError(name.empty() ? "no input is" : Cat(Quoted(name), " is not"),
                                " an image: a tensor of floats with 3 or 4 axes");
  }
  const std::string names = Join(found, ", ", [](const Node* it) { return Quoted(it->name); });
  if (found.size() > 1)
    std::erase_if(found, [](const Node* input) { return AsMap(input->type.shape)[1] != 3; });
  if (found.size() == 1) return found[0];
  return InvalidArgumentError("the image might be any of ", names, "; name it with input=NAME");
}

class FrameReader {
 public:
  FrameReader(Graph& graph, Node& image, const Pixels& pixels)
      : graph_(graph), image_(image), pixels_(pixels), map_(AsMap(image.type.shape)) {
    for (const Node& node : graph.nodes) symbols_.merge(SymbolsOf(node.type.shape));
    for (const Definition& definition : graph.definitions) symbols_.insert(definition.symbol);
  }

  Status Run() && {
    RETURN_IF_ERROR(Measure());
    RETURN_IF_ERROR(Resolve());
    ASSIGN_OR_RETURN(Node * value, Read());
    for (auto node = first_old_; node != graph_.nodes.end(); ++node) {
      std::ranges::replace(node->operands, &image_, value);
      node->stage = nullptr;
      ASSIGN_OR_RETURN(node->type.shape,
                       Annotate(InferShape(*node), Cat("with an image of ", Bracketed(map_))));
    }
    for (Output& output : graph_.outputs) {
      if (output.value == &image_) output.value = value;
    }
    if (!pixels_.placement.empty()) RETURN_IF_ERROR(AddPlacement());
    graph_.RemoveDeadNodes();
    const auto converts = [](const Node& node) {
      return node.is(op::kCast) && node.source == kSource && node.type.rank() == 4 &&
             node.data().type.dtype == DType::kU8;
    };
    if (const auto cast = std::ranges::find_if(graph_.nodes, converts);
        cast != graph_.nodes.end()) {
      RETURN_IF_ERROR(ResizeFramesFirst(graph_, *cast));
      graph_.RemoveDeadNodes();
    }
    return Verify(graph_).status();
  }

 private:
  Dim Fresh(std::string_view what, int side) {
    return Dim::Symbol(FreshSymbol(Cat(what, "_", kSideNames[side]), symbols_));
  }

  Dim Define(std::string_view what, int side, const Dim& value) {
    const Dim symbol = Fresh(what, side);
    definitions_.push_back({Cat(symbol), value});
    return symbol;
  }

  // The frameworks compute this in Python's doubles, whose errors decide some usual sizes.
  Dim FitInto(const Sides& box, int side) {
    const auto ratio = [&](int i) {
      return InFloats(dim::Function::kF64Ratio, {box[i], frame_[i]});
    };
    const auto scaled = [&](int times) {
      return InFloats(dim::Function::kF64Scale, {frame_[side] * times, Min(ratio(0), ratio(1))});
    };
    if (pixels_.truncate) return Define("picture", side, Max(scaled(1), 1));
    // The nearest whole numbers differ only at a tie, which goes to the even one.
    const Dim lower = scaled(-2) * -1 / 2, upper = (scaled(2) + 1) / 2;
    return Define("picture", side, Max(Min(upper, RoundUp(lower, 2)), 1));
  }

  // Gives an extent of the model's image its value.
  Status Settle(int axis, const Dim& value) {
    const std::string_view role = axis == 1 ? "channel count" : kSideNames[axis - 2];
    const Dim now = map_[axis].Substitute(values_);
    if (const auto symbol = map_[axis].symbol(); symbol && !values_.contains(*symbol)) {
      values_[*symbol] = value;
    } else if (now != value) {
      return InvalidArgumentError(
          "input ", Quoted(image_.name), " is ", image_.type, ", so its ", role, " cannot ",
          value.constant() ? Cat("be ", value) : "follow the frame's, as multiple asks");
    }
    map_[axis] = value;
    return {};
  }

  Status Measure() {
    if (!map_[1].constant()) RETURN_IF_ERROR(Settle(1, 3));
    picture_ = frame_ = {map_[2], map_[3]};
    if (pixels_.fit == kAsItIs && pixels_.multiple == 0) return {};
    if (pixels_.fit != kAsItIs && pixels_.size.empty() && !IsConstant({map_[2], map_[3]})) {
      return InvalidArgumentError("input ", Quoted(image_.name), " is ", image_.type,
                                  ", so say which size it shall have, as in ",
                                  pixels_.fit == kResize ? "resize" : "letterbox", "=640x480");
    }
    const Sides box = pixels_.size.empty() ? frame_ : Sides{pixels_.size[0], pixels_.size[1]};
    frame_ = {Fresh("frame", 0), Fresh("frame", 1)};
    for (const int side : {0, 1}) {
      picture_[side] = pixels_.fit == kLetterbox ? FitInto(box, side)
                       : pixels_.fit == kResize  ? box[side]
                                                 : frame_[side];
      // As a product, it lets the model's halved sizes be proved equal.
      const int64_t unit = pixels_.multiple;
      const Dim whole = unit == 0   ? box[side]
                        : unit == 1 ? picture_[side]
                                    : Define("blocks", side, CeilDiv(picture_[side], unit)) * unit;
      RETURN_IF_ERROR(Settle(2 + side, whole));
      if (!pixels_.corner) before_[side] = (whole - picture_[side]) / 2;
    }
    return {};
  }

  // Puts the settled extents wherever the graph names them.
  Status Resolve() {
    for (auto& [symbol, value] : graph_.definitions) {
      value = value.Substitute(values_);
      if (value.constant()) values_[symbol] = value;
      if (!value.constant()) definitions_.push_back({symbol, value});
    }
    graph_.definitions = std::move(definitions_);
    for (Node& node : graph_.nodes) {
      ForEachExtent(node.attributes, [&](Dim& extent) { extent = extent.Substitute(values_); });
      if (&node == &image_) continue;
      for (Dim& extent : node.type.shape) {
        const Dim settled = extent.Substitute(values_);
        if (node.is(OpKind::kInput) && settled != extent && !settled.constant())
          return InvalidArgumentError("input ", Quoted(node.name),
                                      " has the image's size, which multiple leaves open");
        extent = settled;
      }
    }
    return {};
  }

  StatusOr<Node*> PerChannel(Builder& builder, const Numbers& values, std::string_view word) {
    if (values.size() != 1 && map_[1] != std::ssize(values)) {
      return InvalidArgumentError(word, " has ", values.size(), " numbers, but the image has ",
                                  map_[1], map_[1] == 1 ? " channel" : " channels");
    }
    ASSIGN_OR_RETURN(const Tensor list, Tensor::Allocate(DType::kF32, {std::ssize(values), 1, 1}));
    std::ranges::copy(values, list.as<float>());
    return builder.Constant(list, Cat(word));
  }

  // One sampler resizes, pads and converts, so the frame has no copy in floats.
  StatusOr<Node*> Sample(Builder& builder, Node* frames) {
    if (pixels_.fit == kAsItIs && pixels_.multiple == 0)
      return builder.Add(Op(op::kCast), {frames}, {}, DType::kF32);
    const auto after = [&](int side) { return map_[2 + side] - picture_[side] - before_[side]; };
    Attributes attributes = {{attr::kShape, {map_[0], map_[1], picture_[0], picture_[1]}},
                             {attr::kResizeMode, sampling::Rule::kLinear},
                             {attr::kCoordinates, sampling::Coordinates::kHalfPixel}};
    if (pixels_.fit != kResize) {
      attributes.Set(attr::kBefore, {0, 0, before_[0], before_[1]});
      attributes.Set(attr::kAfter, {0, 0, after(0), after(1)});
      attributes.Set(attr::kValue, pixels_.pad);
    }
    return builder.Add(Op(op::kResize), {frames}, attributes, DType::kF32);
  }

  // Makes the input a frame, and returns what the model took in its place.
  StatusOr<Node*> Read() {
    first_old_ = std::ranges::find_if(graph_.nodes,
                                      [](const Node& node) { return !node.is(OpKind::kInput); });
    Builder builder(graph_, first_old_);
    builder.set_source(kSource);
    graph_.sources.try_emplace(kSource, kSource);
    const Shape frames = {map_[0], frame_[0], frame_[1], map_[1]};
    const Type taken = image_.type;
    image_.type = {DType::kU8, {frames.end() - taken.rank(), frames.end()}};
    ASSIGN_OR_RETURN(Node * x, Reshape(builder, &image_, frames));
    ASSIGN_OR_RETURN(x, Transpose(builder, x, {0, 3, 1, 2}));
    if (pixels_.bgr_frames != pixels_.bgr_model) {
      if (map_[1] != 3)
        return InvalidArgumentError("only 3 channels have an order, and the image has ", map_[1]);
      ASSIGN_OR_RETURN(x, Slice(builder, x, 1, 2, 3, -1));
    }
    ASSIGN_OR_RETURN(x, Sample(builder, x));
    const Numbers divisor = pixels_.range == 255 ? Numbers() : Numbers{255 / pixels_.range};
    for (const auto& [step, values, word] :
         {std::tuple(op::kDiv, divisor, "range"), std::tuple(op::kSub, pixels_.mean, "mean"),
          std::tuple(op::kDiv, pixels_.std, "std")}) {
      if (values.empty()) continue;
      ASSIGN_OR_RETURN(Node * operand, PerChannel(builder, values, word));
      ASSIGN_OR_RETURN(x, builder.Add(Op(step), {x, operand}));
    }
    if (taken.dtype != DType::kF32) {
      ASSIGN_OR_RETURN(x, builder.Add(Op(op::kCast), {x}, {}, taken.dtype));
    }
    if (HasChannelsLast(taken.shape)) {
      ASSIGN_OR_RETURN(x, Transpose(builder, x, {0, 2, 3, 1}));
    }
    return Reshape(builder, x, {x->type.shape.end() - taken.rank(), x->type.shape.end()});
  }

  Status AddPlacement() {
    Builder builder(graph_);
    builder.set_source(kSource);
    const Shape values = {before_[1], before_[0], picture_[1], picture_[0]};
    ASSIGN_OR_RETURN(Node * list, builder.Add(Op(op::kExtents), {},
                                              {{attr::kValues, values}, {attr::kShape, {4}}}));
    graph_.outputs.push_back({pixels_.placement, list});
    return {};
  }

  Graph& graph_;
  Node& image_;
  const Pixels& pixels_;
  Shape map_;  // What the model gets.
  Sides frame_, picture_, before_;
  std::set<std::string> symbols_;
  std::vector<Definition> definitions_;
  Substitution values_;  // Of the symbols that the model had.
  Graph::Position first_old_;
};

}  // namespace

Status TakePixels(Graph& graph, const Pixels& pixels) {
  ASSIGN_OR_RETURN(Node * image, FindImage(graph, pixels.input));
  return FrameReader(graph, *image, pixels).Run();
}

}  // namespace detfuse
