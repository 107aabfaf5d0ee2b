#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ops/interpreter.h"
#include "ops/ops.h"
#include "ops/roi_align.h"
#include "ops/view_builder.h"
#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

const Node& Squeezed(const Node& node) {
  return MovesUnitAxes(node) ? Squeezed(node.data()) : node;
}

std::optional<float> ScalarOf(const Node& node) {
  if (!node.is(OpKind::kConstant) || node.value.size() != 1) return std::nullopt;
  return VisitDType(node.type.dtype,
                    [&]<class T>(T) { return CastElement<float>(*node.value.as<T>()); });
}

bool SameElements(const Type& a, const Type& b) { return a.dtype == b.dtype && a.shape == b.shape; }

bool IsZeros(const Node* node) {
  while (node->operands.size() == 1 && (node->is(OpKind::kView) || node->is(op::kCast)))
    node = &node->data();
  if (!node->is(OpKind::kConstant)) return false;
  const StatusOr<Numbers> values = ToVector<float>(node->value);
  return values.ok() && std::ranges::count(*values, 0.0f) == std::ssize(*values);
}

// `where(level == id, roi, ...)`.
struct Branch {
  const Node* level;
  float id;
  Node *mask, *roi;
};

std::optional<Branch> BranchOf(const Node& node) {
  if (!AssignsPooled(node) || !SameElements(node.operands[1]->type, node.type)) return std::nullopt;
  const Node& test = Squeezed(*node.operands[0]);
  if (!test.is(op::kEqual) || node.operands[0]->type.shape != Shape{node.type.shape[0], 1, 1, 1})
    return std::nullopt;
  for (const int side : {0, 1}) {
    if (const auto id = ScalarOf(*test.operands[side]))
      return Branch{&Squeezed(*test.operands[1 - side]), *id, node.operands[0], node.operands[1]};
  }
  return std::nullopt;
}

// A text for each stretch of a column's rows that tells what it computes, wherever the column was
// joined from lists. Equal texts mean equal values.
std::vector<std::string> PrintRows(const Node& value, int64_t column = 0, int depth = 0) {
  constexpr int kMaxDepth = 8;
  const Node& node = Squeezed(value);
  const auto print = [&](const Node* operand) { return PrintRows(*operand, column, depth + 1); };
  const auto same_shape = [&](const Node* operand) {
    return operand->type.shape == node.type.shape;
  };
  const std::string itself = Cat(reinterpret_cast<uintptr_t>(&node), ":", column);
  std::vector<std::string> texts;
  if (depth == kMaxDepth) return {itself};
  if (node.is(op::kSlice) && node.type.rank() == 2 && node.get(attr::kAxis) == 1 &&
      node.get(attr::kStart).constant()) {
    column = *node.get(attr::kStart).constant() + column * node.get(attr::kStep);
    return print(&node.data());
  }
  if (node.is(op::kConcat) && node.get(attr::kAxis) == 0) {
    for (const Node* piece : node.operands)
      std::ranges::move(print(piece), std::back_inserter(texts));
  } else if ((node.is(op::kSub, op::kMul, op::kCast)) && node.type.dtype == DType::kF32 &&
             std::ranges::all_of(node.operands, same_shape)) {
    const auto a = print(node.operands[0]), b = print(node.operands.back());
    for (size_t i = 0; a.size() == b.size() && i < a.size(); ++i) {
      const bool swap = node.is(op::kMul) && b[i] < a[i];
      texts.push_back(
          node.is(op::kCast) && IsFloat(node.data().type.dtype)
              ? a[i]
              : Cat(node.op->name, "(", swap ? b[i] : a[i], ",", swap ? a[i] : b[i], ")"));
    }
  }
  return texts.empty() ? std::vector{itself} : texts;
}

StatusOr<std::vector<std::string>> PrintColumns(Builder& builder, const Node& roi) {
  std::vector<std::string> texts;
  for (int column = 0; column < BoxLengthOf(roi); ++column) {
    ASSIGN_OR_RETURN(const Node* slice, Slice(builder, roi.operands[kRoiBoxes], 1, column, 1));
    std::ranges::move(PrintRows(*slice), std::back_inserter(texts));
  }
  return texts;
}

StatusOr<Node*> BuildArea(Builder& builder, const Node& roi) {
  Node* boxes = roi.operands[kRoiBoxes];
  std::vector<Node*> sides;
  for (const int axis : {0, 1}) {
    ASSIGN_OR_RETURN(Node * side, Slice(builder, boxes, 1, axis + 2, 1));
    if (!roi.get(attr::kRotated)) {
      ASSIGN_OR_RETURN(Node * low, Slice(builder, boxes, 1, axis, 1));
      ASSIGN_OR_RETURN(side, builder.Add(Op(op::kSub), {side, low}, {}, DType::kF32));
    }
    sides.push_back(side);
  }
  return builder.Add(Op(op::kMul), sides, {}, DType::kF32);
}

// The lists that were joined to give these vectors.
Nodes Pieces(Nodes vectors) {
  constexpr size_t kMaxPieces = 256;
  for (size_t i = 0; i < vectors.size() && vectors.size() < kMaxPieces;) {
    const Node& vector = *(vectors[i] = &Squeezed(*vectors[i]));
    const auto keeps_type = [&](const Node* piece) {
      return piece->type.dtype == vector.type.dtype;
    };
    if (vector.is(op::kConcat) && vector.get(attr::kAxis) == 0 &&
        std::ranges::all_of(vector.operands, keeps_type)) {
      vectors.insert(vectors.erase(vectors.begin() + i), vector.operands.begin(),
                     vector.operands.end());
    } else {
      ++i;
    }
  }
  return vectors;
}

// The steps from some value to the level, none of which falls as its one variable rises. Lists may
// take the first steps apart, if they all take the same ones.
class LevelRule {
 public:
  explicit LevelRule(const Node& level) : arguments_(Pieces({&level})) {
    const auto follows_first = [&](const Node* list) {
      return VariableOf(*list) && IsSameStep(*list, *arguments_[0]);
    };
    while (std::ranges::all_of(arguments_, follows_first)) {
      steps_.push_back(arguments_[0]);
      for (const Node*& list : arguments_) list = VariableOf(*list);
      arguments_ = Pieces(arguments_);
    }
    std::ranges::reverse(steps_);
  }

  const Node& argument() const { return *arguments_[0]; }
  std::vector<std::string> PrintArgument() const {
    std::vector<std::string> texts;
    for (const Node* list : arguments_)
      std::ranges::move(PrintRows(*list), std::back_inserter(texts));
    return texts;
  }

  // The value after each step, from the area on.
  Numbers Trace(float area) const {
    Numbers values = {area};
    Tensor value = Tensor::Scalar(area);
    for (const Node* step : steps_) {
      Node scalar = *step;
      scalar.type.shape.clear();
      const std::vector<Tensor> operands = ListOf(step->operands, [&](const Node* operand) {
        return ScalarOf(*operand) ? Tensor{operand->type.dtype, {}, {}, operand->value.data}
                                  : value;
      });
      value = EvaluateOn(scalar, operands).value_or(Tensor::Scalar(NAN));
      values.push_back(ToVector<float>(value).value_or(Numbers{NAN})[0]);
    }
    return values;
  }

  // A step that rises may still give NaN, or wrap, at the ends of the range.
  bool StaysInRange() const {
    const Numbers least = Trace(0), most = Trace(FLT_MAX);
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (!(least[i + 1] <= most[i + 1]) || (!IsFloat(steps_[i]->type.dtype) && most[i] >= 0x1p31f))
        return false;
    }
    return true;
  }

 private:
  static const Node* VariableOf(const Node& node) {
    const auto varies = [](const Node* operand) { return !ScalarOf(*operand); };
    if (!node.has(kMonotonic) || std::ranges::count_if(node.operands, varies) != 1 ||
        SizeOf(node.type.dtype) == 1)
      return nullptr;
    const bool first = varies(node.operands[0]);
    if (!first && (node.is(op::kSub, op::kDiv))) return nullptr;
    if ((node.is(op::kMul, op::kDiv)) &&
        !(*ScalarOf(*node.operands[first]) > 0 && IsFloat(node.type.dtype)))
      return nullptr;
    return *std::ranges::find_if(node.operands, varies);
  }

  static bool IsSameStep(const Node& a, const Node& b) {
    const auto scalar = [](const Node* operand) { return ScalarOf(*operand); };
    return a.op == b.op && a.type.dtype == b.type.dtype &&
           std::ranges::equal(a.operands, b.operands, {}, scalar, scalar);
  }

  Nodes arguments_, steps_;
};

// The batch indices without their conversion, which each level has for itself.
std::vector<std::string> PrintBatch(const Node& roi) {
  const Node& batch = *roi.operands[kRoiBatch];
  return PrintRows(batch.is(op::kCast) && batch.type.dtype == DType::kI64 ? batch.data() : batch);
}

Status CheckAlike(Builder& builder, const std::vector<Branch>& branches) {
  const Node& first = *branches[0].roi;
  ASSIGN_OR_RETURN(const auto boxes, PrintColumns(builder, first));
  for (const Branch& branch : branches) {
    const Node& roi = *branch.roi;
    Attributes attributes = roi.attributes;
    attributes.Set(attr::kScale, first.get(attr::kScale));
    ASSIGN_OR_RETURN(const auto own, PrintColumns(builder, roi));
    if (attributes != first.attributes || roi.operands.size() != 3)
      return InvalidArgumentError(roi, " and ", first, " differ in more than their scales");
    if (own != boxes || PrintBatch(roi) != PrintBatch(first))
      return InvalidArgumentError(roi, " and ", first, " pool different boxes");
    if (branch.level != branches[0].level)
      return InvalidArgumentError(roi, " and ", first, " are chosen by different levels");
  }
  return {};
}

// What the chain does with boxes whose area is negative or NaN. The frameworks take its square
// root, so that their level is NaN, or the integer that NaN becomes.
enum class Negatives { kNoMap, kFirstMap, kEither };

StatusOr<Negatives> FollowNegativeAreas(const LevelRule& rule,
                                        const std::vector<Branch>& branches) {
  const float first = rule.Trace(0).back();
  int in_first = 0;
  bool in_other = false;
  for (const float area : {-FLT_TRUE_MIN, -FLT_MAX, NAN}) {
    const float id = rule.Trace(area).back();
    in_first += id == first;
    in_other |= id != first && Contains(branches, id, &Branch::id);
  }
  if (in_first == 3) return Negatives::kFirstMap;
  if (in_other || std::ranges::min(branches, {}, &Branch::id).id < first)
    return InvalidArgumentError(
        "a box of negative area may get another map than the least boxes do");
  return in_first == 0 ? Negatives::kNoMap : Negatives::kEither;
}

// Rows that no branch takes keep those of `base`.
StatusOr<Node*> KeepBase(Builder& builder, const std::vector<Branch>& branches, Node* pooler,
                         Node* base) {
  Node* taken = branches[0].mask;
  for (size_t i = 1; i < branches.size(); ++i) {
    ASSIGN_OR_RETURN(taken, builder.Add(Op(op::kMax), {taken, branches[i].mask}));
  }
  return builder.Add(Op(op::kWhere), {taken, pooler, base});
}

// `branches` has the last assignment first, which is the one that counts. They overwrite `base`.
StatusOr<Node*> BuildPooler(Builder& builder, const std::vector<Branch>& branches, Node& base) {
  RETURN_IF_ERROR(CheckAlike(builder, branches));
  const Node& first = *branches.back().roi;
  const LevelRule rule(*branches[0].level);
  ASSIGN_OR_RETURN(const Node* area, BuildArea(builder, first));
  if (rule.PrintArgument() != PrintRows(*area) || !rule.StaysInRange()) {
    return InvalidArgumentError(
        "the level is not a rising function of the boxes' fp32 area; it follows from ",
        rule.argument());
  }
  std::vector<Node*> operands = {first.operands[kRoiBoxes], first.operands[kRoiBatch]};
  Numbers scales, areas;
  for (float least = 0; !std::isinf(least);) {
    const float id = rule.Trace(least).back();
    const auto branch = std::ranges::find(branches, id, &Branch::id);
    if (branch == branches.end())
      return InvalidArgumentError("a box of area ", least, " gets level ", id,
                                  ", which no map takes");
    if (!scales.empty()) areas.push_back(least);
    operands.push_back(branch->roi->operands[kRoiMap]);
    scales.push_back(branch->roi->get(attr::kScale));
    const float next = LeastArea([&](float larger) { return rule.Trace(larger).back() > id; });
    if (next <= least) return InvalidArgumentError("the level does not rise with the area");
    least = next;
  }
  ASSIGN_OR_RETURN(const Negatives negatives, FollowNegativeAreas(rule, branches));
  const bool zeros = negatives == Negatives::kNoMap && IsZeros(&base);
  Attributes attributes = first.attributes;
  attributes.Set(attr::kNegativeArea, zeros ? NegativeArea::kZeros : NegativeArea::kFirstMap);
  attributes.Set(attr::kScale, 1.0f);
  attributes.Set(attr::kScales, scales);
  attributes.Set(attr::kAreas, areas);
  ASSIGN_OR_RETURN(Node * pooler, builder.Add(*first.op, operands, attributes));
  if (!zeros && negatives != Negatives::kFirstMap)
    return KeepBase(builder, branches, pooler, &base);
  if (!base.is(op::kReshape) || Product(base.type.shape) == Product(base.data().type.shape))
    return pooler;
  // Each call must still show that the base has one row for each box.
  ASSIGN_OR_RETURN(Node * as_base, Reshape(builder, pooler, base.data().type.shape));
  return Reshape(builder, as_base, pooler->type.shape);
}

}  // namespace

Status MergePyramids(Graph& graph, PassContext& context) {
  graph.RemoveDeadNodes();
  NodeSet inner, poolers;
  for (const Node& node : graph.nodes) {
    if (BranchOf(node)) inner.insert(node.operands[2]);
  }
  RETURN_IF_ERROR(RewriteEach(graph, [&](Builder& builder, const Node& last) -> Node* {
    std::vector<Branch> branches;
    Nodes members;
    Node* base = nullptr;
    for (const Node* node = &last; !inner.contains(&last) && BranchOf(*node); node = base) {
      base = node->operands[2];
      branches.push_back(*BranchOf(*node));
      members.insert(members.begin(), {branches.back().roi, node});
    }
    if (branches.empty()) return nullptr;
    // The pooler takes the label of its first level, or of a member that must stay in fp32.
    const auto kept = std::ranges::find_if(
        members, [&](const Node* member) { return context.choices.KeepsFp32(*member); });
    builder.set_source(LabelOf(kept == members.end() ? *members[0] : **kept));
    const StatusOr<Node*> pooler = BuildPooler(builder, branches, *base);
    if (!pooler.ok()) {
      context.refusals.emplace_back(
          "pyramid", members, Cat(pooler.status().message(), ", so each map pools every box"));
      return nullptr;
    }
    std::ranges::reverse(members);  // The first level names the rewrite too.
    if (!SameElements((*pooler)->type, last.type) || !context.MayRewrite("pyramid", members))
      return nullptr;
    (*pooler)->type.layout = last.type.layout;
    poolers.insert(*pooler);
    return *pooler;
  }));
  graph.RemoveDeadNodes();
  for (const Node& node : graph.nodes) {
    if (!node.is(op::kWhere) || BranchOf(node) || poolers.contains(&node)) continue;
    Nodes near = {node.operands[1]};
    near.insert(near.end(), node.operands[1]->operands.begin(), node.operands[1]->operands.end());
    for (const Node* roi : near) {
      if (!roi->is(op::kRoiAlign)) continue;
      context.refusals.emplace_back(
          "pyramid", Nodes{roi, &node},
          "its rows are not simply assigned where a level equals a number, so its "
          "map pools every box");
    }
  }
  return {};
}

}  // namespace detfuse
