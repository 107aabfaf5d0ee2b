#include "frontend/onnx/selections.h"

#include "frontend/onnx/extents.h"
#include "ops/indexing.h"
#include "ops/roi_align.h"
#include "ops/samplers.h"
#include "ops/selection.h"
#include "ops/view_builder.h"
#include "passes/analysis/translator.h"

namespace detfuse {
namespace {

Shape RowOf(const Shape& shape) { return {shape.begin() + 1, shape.end()}; }

// `x[level == 2]` and `out[level == 2]` may each compute their own mask.
std::string KeyOf(const Node& mask) {
  if (!mask.is(OpKind::kPointwise)) return Cat(reinterpret_cast<uintptr_t>(&mask));
  return Cat(mask.op->name, mask.type, Join(mask.operands, ",", [](const Node* operand) {
               if (!operand->is(OpKind::kConstant) || operand->value.size() != 1)
                 return Cat(reinterpret_cast<uintptr_t>(operand));
               return Cat(operand->type, ToBytes(operand->value).value_or(""));
             }));
}

// What `value` repeats along its other axes, if it is views that leave axis 0 alone.
const Node& BehindRowViews(const Node& value) {
  const Node* node = &value;
  for (; node->is(op::kExpand) || MovesUnitAxes(*node); node = &node->data()) {
    const Type &from = node->data().type, &to = node->type;
    if (from.rank() == 0 || to.rank() == 0 || from.shape[0] != to.shape[0] ||
        (node->is(op::kExpand) && from.rank() != to.rank()))
      break;
  }
  return *node;
}

bool Mentions(const Shape& shape, const Dim& count) {
  return SymbolsOf(shape).contains(*count.symbol());
}

// Whether each row of the result depends on the same row of this operand alone.
bool IsRowWise(const Node& node, int operand) {
  if (node.is(op::kRoiAlign)) return operand < kRoiMap;
  if (node.is(op::kConv) || node.has(kPools)) return operand == 0;
  if (node.is(op::kReshape)) return true;
  if (node.is(op::kSlice) && node.get(attr::kAxis) == 0) return false;
  return (node.is(OpKind::kPointwise) || node.is(OpKind::kView)) &&
         node.operands[operand]->type.rank() == node.type.rank();
}

// The coordinates of every element of the rows that `nonzero` picks.
StatusOr<Node*> SpreadOver(Builder& builder, Node* nonzero, const Shape& row) {
  Shape each = row, unit(row.size() + 2, 1);
  each.insert(each.begin(), unit[0] = nonzero->type.shape[0]);
  each.emplace_back(1);
  std::vector<Node*> columns(1);
  ASSIGN_OR_RETURN(columns[0], Reshape(builder, nonzero, unit));
  ASSIGN_OR_RETURN(columns[0], Expand(builder, columns[0], each));
  for (size_t axis = 1; axis <= row.size(); ++axis) {
    Shape steps(each.size());
    steps[axis] = 1;
    ASSIGN_OR_RETURN(
        columns.emplace_back(),
        builder.Add(Op(op::kExtents), {},
                    {{attr::kValues, {Dim()}}, {attr::kShape, each}, {attr::kSteps, steps}}));
  }
  ASSIGN_OR_RETURN(Node * joined, Concat(builder, columns, std::ssize(columns)));
  return Reshape(builder, joined, {Product(each), std::ssize(columns)});
}

// Builds values of the rows that one `nonzero` picks again, for all the rows of its mask.
class AllRows {
 public:
  AllRows(Builder& builder, const Node& nonzero, bool folds)
      : builder_(builder), nonzero_(nonzero), count_(nonzero.get(attr::kCount)), folds_(folds) {}

  // `value`, which a call must show to have a row for each of the mask's.
  StatusOr<Node*> Require(Node* value) {
    Shape shape = value->type.shape;
    assumes_ |=
        std::exchange(shape[0], nonzero_.data().type.shape[0]) != nonzero_.data().type.shape[0];
    if (folds_ || shape == value->type.shape) return Reshape(builder_, value, shape);
    return builder_.Add(Op(op::kReshape), {value}, {{attr::kShape, shape}});
  }

  // Only a pooler is taken at its word that its lists are as long as its mask.
  bool holds() const { return pools_ || !assumes_; }

  StatusOr<Node*> Of(Node* value, int depth = 0) {
    constexpr int kMaxDepth = 256;
    if (!Mentions(value->type.shape, count_)) return value;
    if (made_.contains(value)) return made_[value];
    const auto refuse = [&] { return InvalidArgumentError(*value, " does not work row by row"); };
    if (value->type.shape[0] != count_ || Mentions(RowOf(value->type.shape), count_) ||
        depth > kMaxDepth)
      return refuse();
    if (TakesRows(*value)) return Require(value->operands[0]);
    std::vector<Node*> operands = value->operands;
    bool follows = value->is(op::kExpand);
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!Mentions(operands[i]->type.shape, count_)) continue;
      if (!IsRowWise(*value, i)) return refuse();
      ASSIGN_OR_RETURN(operands[i], Of(operands[i], depth + 1));
      follows = true;
    }
    if (!follows) return refuse();
    pools_ |= value->is(op::kRoiAlign);
    Attributes attributes = value->attributes;
    if (attributes.contains(attr::kShape.name)) {
      Shape shape = value->type.shape;
      shape[0] = nonzero_.data().type.shape[0];
      attributes.Set(attr::kShape, shape);
    }
    Builder builder = builder_;
    builder.set_source(value->source);
    ASSIGN_OR_RETURN(Node * whole,
                     builder.Add(*value->op, operands, attributes, value->type.dtype));
    ASSIGN_OR_RETURN(Node * folded,
                     folds_ && whole->is(OpKind::kView) ? FoldView(builder, *whole) : nullptr);
    return made_[value] = folded ? folded : whole;
  }

 private:
  bool TakesRows(const Node& node) const {
    return node.is(op::kGather) && node.get(attr::kAxis) == 0 && CountIndexed(node) == 1 &&
           &BehindRowViews(*node.operands[1]) == &nonzero_ &&
           RowOf(node.type.shape) == RowOf(node.data().type.shape) &&
           !Mentions(node.data().type.shape, count_);
  }

  Builder& builder_;
  const Node& nonzero_;
  const Dim count_;
  const bool folds_;
  bool assumes_ = false, pools_ = false;
  NodeMap<Node*> made_;
};

StatusOr<Node*> AsWhere(Builder& builder, const Node& nonzero, Node* base, Node* rows, bool folds) {
  AllRows all(builder, nonzero, folds);
  ASSIGN_OR_RETURN(base, all.Require(base));
  Shape shape = base->type.shape, column(shape.size(), 1);
  column[0] = std::exchange(shape[0], nonzero.get(attr::kCount));
  ASSIGN_OR_RETURN(rows, Reshape(builder, rows, shape));
  ASSIGN_OR_RETURN(rows, all.Of(rows));
  if (!all.holds()) return nullptr;
  Node* mask = nonzero.operands[0];
  if (mask->type.dtype != DType::kBool) {
    ASSIGN_OR_RETURN(mask, builder.Add(Op(op::kCast), {mask}, {}, DType::kBool));
  }
  ASSIGN_OR_RETURN(mask, Reshape(builder, mask, column));
  return builder.Add(Op(op::kWhere), {mask, rows, base});
}

}  // namespace

// A mask with one element in each row is taken as a vector.
StatusOr<Node*> Selections::OfElements(Node* mask) {
  const std::string key = KeyOf(*mask);
  if (nonzeros_.contains(key)) return nonzeros_[key];
  if (const Shape& shape = mask->type.shape; Product(RowOf(shape)) == 1) {
    ASSIGN_OR_RETURN(mask, Reshape(builder_, mask, {shape[0]}));
  }
  const Dim count = Dim::Symbol(FreshSymbol(Cat("picked", nonzeros_.size()), symbols_));
  ASSIGN_OR_RETURN(Node * nonzero, builder_.Add(Op(op::kNonZero), {mask}, {{attr::kCount, count}}));
  if (mask->type.rank() == 1) picked_[nonzero] = {nonzero, {}};
  return nonzeros_[key] = nonzero;
}

StatusOr<Node*> Selections::NonZero(Node* mask) {
  RETURN_IF_ERROR(CheckAxis(mask->type, 0));
  Node* rows = const_cast<Node*>(&BehindRowViews(*mask));
  if (Product(RowOf(rows->type.shape)) != 1) return OfElements(mask);
  ASSIGN_OR_RETURN(Node * nonzero, OfElements(rows));
  const Shape row = RowOf(mask->type.shape);
  if (row.empty()) return nonzero;
  ASSIGN_OR_RETURN(Node * coordinates, SpreadOver(builder_, nonzero, row));
  picked_[coordinates] = {nonzero, row};
  return coordinates;
}

std::optional<Dim> Selections::Count(const Node& mask) {
  if (mask.type.dtype != DType::kBool || KnownElements(mask) || mask.type.rank() == 0)
    return std::nullopt;
  // The coordinates of a whole map would take many times its memory.
  if (Product(RowOf(mask.type.shape)) != 1 && !nonzeros_.contains(KeyOf(mask))) return std::nullopt;
  const StatusOr<Node*> coordinates = NonZero(const_cast<Node*>(&mask));
  return coordinates.ok() ? std::optional((*coordinates)->type.shape[0]) : std::nullopt;
}

bool Selections::Picks(const Node& indices) const {
  return picked_.contains(&indices) || picked_.contains(&BehindRowViews(indices));
}

Node* Selections::PutRows(Node* base, Node* indices, Node* rows, bool by_element) {
  if (!Picks(*indices) || base->type.rank() == 0) return nullptr;
  const bool itself = picked_.contains(indices);
  const auto& [nonzero, row] = picked_.at(itself ? indices : &BehindRowViews(*indices));
  Shape shape = base->type.shape;
  shape[0] = nonzero->get(attr::kCount);
  const bool whole_rows = !row.empty() ? !by_element && itself && row == RowOf(shape)
                          : by_element ? indices->type.shape == shape
                                       : indices->type.shape == Shape{shape[0], 1};
  return whole_rows ? AsWhere(builder_, *nonzero, base, rows, folds_).value_or(nullptr) : nullptr;
}

}  // namespace detfuse
