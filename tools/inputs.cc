// Inputs for the verbs that can do without the user's.
#include <numbers>

#include "ops/roi_align.h"
#include "runtime/random.h"
#include "tools/job.h"

namespace detfuse {
namespace {

// The inputs that the boxes of `roi` are views of, with or without a first column of images.
Nodes BoxInputs(const Node& roi) {
  Nodes pending, inputs;
  for (const BoxList& list : BoxListsOf(roi)) pending.push_back(roi.operands[list.operand]);
  NodeSet seen;
  const int length = BoxLengthOf(roi);
  WalkBack(pending, [&](const Node* node) {
    const Dim width = node->type.rank() == 2 ? node->type.shape[1] : 0;
    if (node->is(OpKind::kInput) && (width == length || width == length + 1))
      inputs.push_back(node);
    return node->is(OpKind::kView) && seen.insert(node).second;
  });
  return inputs;
}

// RoIAlign's time depends on its boxes, so they spread over the first image, up to a quarter of
// its sides.
Status FillBoxes(const Node& roi, const Bindings& bindings, const std::string& name,
                 const Tensor& boxes) {
  const Ints map = Evaluate(roi.data().type.shape, bindings);
  const float scale = LevelsOf(roi)[0].settings.scale, image[2] = {map[3] / scale, map[2] / scale};
  const bool rotated = roi.get(attr::kRotated);
  const float turn = 2 * std::numbers::pi_v<float> / roi.get(attr::kAngleScale);
  ASSIGN_OR_RETURN(const Tensor wide, Tensor::Allocate(DType::kF32, boxes.shape));
  FillRandom(wide, 1, 0, 1);
  for (int64_t i = 0, width = boxes.shape[1]; i < wide.size(); ++i) {
    float* side = wide.as<float>() + i;
    const int64_t column = i % width - (width - BoxLengthOf(roi));
    *side = column < 0   ? 0
            : column < 2 ? (*side * 0.75f + (rotated ? 0.125f : 0)) * image[column]
            : column < 4 ? (rotated ? 0 : side[-2]) + *side * 0.25f * image[column - 2]
                         : *side * turn;
  }
  CopyElements(wide, boxes);
  Note("input ", Quoted(name), " is random boxes in ", image[0], "x", image[1]);
  return {};
}

}  // namespace

StatusOr<std::vector<Tensor>> CompleteInputs(const std::vector<Port>& ports, const Graph& model,
                                             NamedTensors given) {
  Bindings bindings;
  for (const auto& [name, type] : ports) {
    if (!given.contains(name) || given[name].rank() != type.rank()) continue;
    for (int axis = 0; axis < type.rank(); ++axis) {
      if (const auto symbol = type.shape[axis].symbol())
        bindings[*symbol] = given[name].shape[axis];
    }
  }
  std::set<std::string> random;
  for (const auto& [name, type] : ports) {
    if (given.contains(name)) continue;
    const auto unknown = [&](const Dim& dim) {
      return dim.symbol() && !bindings.contains(*dim.symbol());
    };
    if (std::ranges::any_of(type.shape, unknown)) {
      return InvalidArgumentError("input ", Quoted(name), " is ", type,
                                  "; fix its size with --shape or --input");
    }
    ASSIGN_OR_RETURN(given[name],
                     Tensor::Allocate(type.dtype, Evaluate(type.shape, bindings), type.layout));
    FillRandom(given[name], given.size(), IsFloat(type.dtype) ? -1 : 0, 1);
    random.insert(name);
  }
  ASSIGN_OR_RETURN(std::vector<Tensor> inputs, OrderInputs(ports, given));
  ASSIGN_OR_RETURN(bindings, BindShapes(ports, inputs));
  for (const Node& node : model.nodes) {
    for (const Node* boxes : node.is(op::kRoiAlign) ? BoxInputs(node) : Nodes()) {
      if (random.erase(boxes->name) > 0)
        RETURN_IF_ERROR(FillBoxes(node, bindings, boxes->name, given[boxes->name]));
    }
  }
  for (const std::string& name : random) Note("input ", Quoted(name), " is random");
  return inputs;
}

}  // namespace detfuse
