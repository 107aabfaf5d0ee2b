#include "frontend/onnx/selections.h"

#include <ranges>

#include "ops/ops.h"
#include "ops/roi_align.h"
#include "ops/view_builder.h"

namespace detfuse {
namespace {

// No plan has these two ops, so they are opaque where their rows are not put back.
constexpr AttributeId<Shape> kRow{"row"};

const OpDef& NonZeroOp() {
  // `row` is the shape over which each row of the mask is repeated.
  constexpr auto kShape = [](const Node& node, Decision&) -> StatusOr<Shape> {
    return Shape{node.get(attr::kCount) * Product(node.get(kRow)), std::ssize(node.get(kRow)) + 1};
  };
  static const OpDef op("nonzero", OpKind::kOpaque, "mask", "",
                        {{attr::kCount, Dim()}, {kRow, Shape{}}}, kShape);
  return op;
}

const OpDef& TakeRowsOp() {
  constexpr auto kShape = [](const Node& node, Decision&) -> StatusOr<Shape> {
    Shape shape = node.data().type.shape;
    shape[0] = node.get(attr::kCount);
    return shape;
  };
  static const OpDef op("take_rows", OpKind::kOpaque, "x", "", {{attr::kCount, Dim()}}, kShape);
  return op;
}

Shape RowOf(const Shape& shape) { return {shape.begin() + 1, shape.end()}; }

// `x[level == 2]` and `out[level == 2]` may each compute their own mask.
std::string KeyOf(const Node& mask) {
  if (!mask.is(OpKind::kPointwise)) return Cat(reinterpret_cast<uintptr_t>(&mask));
  return Cat(mask.op->name, Join(mask.operands, ",", [](const Node* operand) {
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

}  // namespace

Dim Selections::CountOf(const Node& rows, const std::string& asker) {
  const Dim& count =
      counts_.try_emplace(KeyOf(rows), Dim::Symbol(Cat("picked.", counts_.size()))).first->second;
  askers_.emplace(Cat(count), asker);
  return count;
}

StatusOr<Node*> Selections::NonZero(Node* mask, const std::string& asker) {
  const Shape shape = mask->type.shape;
  Node* rows = const_cast<Node*>(&BehindRowViews(*mask));
  if (shape.empty() || Product(RowOf(rows->type.shape)) != 1) {
    return InvalidArgumentError("it is supported only on a mask of whole rows, and its input is ",
                                mask->type);
  }
  const Dim count = CountOf(*rows, asker);
  ASSIGN_OR_RETURN(rows, Reshape(builder_, rows, {shape[0]}));
  return builder_.Add(NonZeroOp(), {rows}, {{attr::kCount, count}, {kRow, RowOf(shape)}},
                      DType::kI64);
}

std::optional<Dim> Selections::Count(const Node& mask, const std::string& asker) {
  if (mask.type.rank() != 1 || mask.type.dtype != DType::kBool) return std::nullopt;
  return CountOf(BehindRowViews(mask), asker);
}

bool Selections::Picks(const Node& indices) { return BehindRowViews(indices).op == &NonZeroOp(); }

// `value`, which a call must show to have `count` rows.
StatusOr<Node*> Selections::WithRows(Node* value, const Dim& count) {
  if (value->type.rank() == 0) return InvalidArgumentError("a scalar has no rows");
  Shape shape = value->type.shape;
  shape[0] = count;
  if (folds_ || shape == value->type.shape) return Reshape(builder_, value, shape);
  return builder_.Add(Op(op::kReshape), {value}, {{attr::kShape, shape}});
}

StatusOr<Node*> Selections::TakeRows(Node* data, Node* indices, const std::string& asker) {
  const Node& nonzero = BehindRowViews(*indices);
  const Dim& count = nonzero.get(attr::kCount);
  if (Product(indices->type.shape) != count)
    return InvalidArgumentError("its indices must name whole rows, each once");
  ASSIGN_OR_RETURN(data, WithRows(data, nonzero.data().type.shape[0]));
  askers_.emplace(Cat(count), asker);
  return builder_.Add(TakeRowsOp(), {data}, {{attr::kCount, count}});
}

StatusOr<Node*> Selections::ForAllRows(Node* value, const Node& nonzero, NodeMap<Node*>& made,
                                       int depth) {
  constexpr int kMaxDepth = 256;
  const Dim& count = nonzero.get(attr::kCount);
  if (!Mentions(value->type.shape, count)) return value;
  if (made.contains(value)) return made[value];
  const auto refuse = [&] {
    return InvalidArgumentError(
        "the rows that it puts back pass through ", *value,
        ", which is not supported between picking them and putting them back. If a "
        "trace fixed their number, trace again with two or more boxes on each level");
  };
  if (value->type.shape[0] != count || Mentions(RowOf(value->type.shape), count) ||
      depth > kMaxDepth)
    return refuse();
  if (value->op == &TakeRowsOp()) return value->operands[0];
  std::vector<Node*> operands = value->operands;
  bool follows = value->is(op::kExpand);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!Mentions(operands[i]->type.shape, count)) continue;
    if (!IsRowWise(*value, i)) return refuse();
    ASSIGN_OR_RETURN(operands[i], ForAllRows(operands[i], nonzero, made, depth + 1));
    follows = true;
  }
  if (!follows) return refuse();
  Attributes attributes = value->attributes;
  if (attributes.contains(attr::kShape.name)) {
    Shape shape = value->type.shape;
    shape[0] = nonzero.data().type.shape[0];
    attributes.Set(attr::kShape, shape);
  }
  Builder builder = builder_;
  builder.set_source(value->source);
  ASSIGN_OR_RETURN(Node * whole, builder.Add(*value->op, operands, attributes, value->type.dtype));
  ASSIGN_OR_RETURN(Node * folded,
                   folds_ && whole->is(OpKind::kView) ? FoldView(builder, *whole) : nullptr);
  return made[value] = folded ? folded : whole;
}

StatusOr<Node*> Selections::PutRows(Node* base, Node* indices, Node* rows, bool by_element) {
  const Node& nonzero = BehindRowViews(*indices);
  Node* mask = nonzero.operands[0];
  ASSIGN_OR_RETURN(base, WithRows(base, mask->type.shape[0]));
  Shape shape = base->type.shape;
  shape[0] = nonzero.get(attr::kCount);
  const Shape& row = nonzero.get(kRow);
  const bool whole_rows = !row.empty() ? !by_element && indices == &nonzero && row == RowOf(shape)
                          : by_element ? indices->type.shape == shape
                                       : indices->type.shape == Shape{shape[0], 1};
  if (!whole_rows)
    return InvalidArgumentError("its indices must name whole rows of ", base->type, ", each once");
  ASSIGN_OR_RETURN(rows, Reshape(builder_, rows, shape));
  NodeMap<Node*> made;
  ASSIGN_OR_RETURN(rows, ForAllRows(rows, nonzero, made, 0));
  if (mask->type.dtype != DType::kBool) {
    ASSIGN_OR_RETURN(mask, builder_.Add(Op(op::kCast), {mask}, {}, DType::kBool));
  }
  Shape column(shape.size(), 1);
  column[0] = mask->type.shape[0];
  ASSIGN_OR_RETURN(mask, Reshape(builder_, mask, column));
  put_back_.insert(Cat(shape[0]));
  return builder_.Add(Op(op::kWhere), {mask, rows, base});
}

std::set<std::string> Selections::NeverPutBack() const {
  std::set<std::string> open;
  for (const auto& [count, asker] : askers_) {
    if (!put_back_.contains(count)) open.insert(asker);
  }
  return open;
}

Status Selections::CheckPutBack(const Graph& graph) const {
  if (askers_.empty()) return {};
  for (const Node& node : std::views::reverse(graph.nodes)) {
    std::set<std::string> symbols = AttributeSymbols(node);
    symbols.merge(SymbolsOf(node.type.shape));
    for (const std::string& symbol : symbols) {
      if (!askers_.contains(symbol)) continue;
      return InvalidArgumentError(
          askers_.lower_bound(symbol)->second,
          ": the rows that it picks are supported only until a scatter puts them back, ",
          "since their number depends on the data, but node ", Quoted(node.source),
          " keeps them apart");
    }
  }
  return {};
}

}  // namespace detfuse
