#include "ops/interpreter.h"
#include "ops/ops.h"
#include "ops/view_builder.h"
#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

bool SwapsLastAxes(const Node& node) {
  if (!node.is(op::kTranspose) || node.type.rank() < 2) return false;
  Ints perm = node.get(attr::kPerm);
  std::swap(perm.back(), perm.end()[-2]);
  return std::ranges::is_sorted(perm);
}

bool IsRowSoftmax(const Node& node) {
  return node.is(op::kSoftmax) && node.get(attr::kAxes) == Ints{node.type.rank() - 1};
}

class Lowering {
 public:
  Lowering(Builder& builder, const Node& node, const NodeMap<int>& uses)
      : builder_(builder), node_(node), uses_(uses) {}

  // The result's elements, in some shape.
  StatusOr<Node*> Run(PassContext& context) {
    const Shape& b = b_->type.shape;
    if (Product({b.begin(), b.end() - 2}) == 1) {
      Node* map = FlattenedMap(context);
      return map && context.MayRewrite("flatten-conv", {&node_}) ? OverWholeMap(map) : OverPixels();
    }
    return RowByRow();
  }

 private:
  // An input in the default layout is a matrix already, and would be slow to read as a map.
  Node* FlattenedMap(const PassContext& context) const {
    if (!a_->is(op::kReshape) || a_->type.rank() != 2 || a_->operands[0]->type.rank() != 4)
      return nullptr;
    if (a_->operands[0]->is(OpKind::kInput) && !context.options.native_edges &&
        a_->operands[0]->type.layout != Layout::kChannelsLast)
      return nullptr;
    const Shape& map = a_->operands[0]->type.shape;
    const Shape window(map.begin() + 1, map.end());
    const bool fits =
        map[0] == rows_ && IsConstant(window) && Product(window) == depth_ && depth_ != 0;
    return fits ? a_->operands[0] : nullptr;
  }

  StatusOr<Node*> Rearrange(Node* x, const Shape& before, const Ints& perm, const Shape& after) {
    ASSIGN_OR_RETURN(x, Reshape(builder_, x, before));
    ASSIGN_OR_RETURN(x, Transpose(builder_, x, perm));
    return Reshape(builder_, x, after);
  }

  StatusOr<Node*> Conv(Node* map, const Shape& filter_shape) {
    // Without a leading axis, the transpose of a Gemm's weight cancels.
    ASSIGN_OR_RETURN(Node * filter,
                     IsConstantExpression(*b_)
                         ? Rearrange(b_, {depth_, columns_}, {1, 0}, filter_shape)
                         : Rearrange(b_, {1, depth_, columns_}, {0, 2, 1}, filter_shape));
    return builder_.Add(Op(op::kConv), {map, filter}, {{attr::kTf32, node_.get(attr::kTf32)}},
                        node_.type.dtype);
  }

  StatusOr<Node*> OverWholeMap(Node* map) {
    const Shape& shape = map->type.shape;
    return Conv(map, {columns_, shape[1], shape[2], shape[3]});
  }

  // Each row is a pixel. Up to three leading axes stay apart, so that any strides will do.
  StatusOr<Node*> OverPixels() {
    Shape pixels(a_->type.shape.begin(), a_->type.shape.end() - 1);
    while (pixels.size() > 3) {
      pixels[1] = pixels[0] * pixels[1];
      pixels.erase(pixels.begin());
    }
    pixels.resize(3, 1);
    ASSIGN_OR_RETURN(
        Node * map,
        Rearrange(a_, {pixels[0], pixels[1], pixels[2], a_->type.shape.back()}, {0, 3, 1, 2},
                  {pixels[0], a_->type.shape.back(), pixels[1], pixels[2]}));
    ASSIGN_OR_RETURN(Node * conv, Conv(map, {columns_, depth_, 1, 1}));
    return Transpose(builder_, conv, {0, 2, 3, 1});
  }

  // The batch as two axes, which become a map's images and rows. Attention often merges its images
  // and heads just before a product, and they stay apart here, which spares a copy.
  Shape TwoAxes() const {
    Shape axes = batch_;
    for (const Node* x : {a_, b_}) {
      if (SwapsLastAxes(*x)) x = &x->data();
      if (IsRowSoftmax(*x)) x = &x->data();
      if (batch_.size() != 1 || !x->is(op::kReshape)) continue;
      const Shape& before = x->data().type.shape;
      if (before.size() == 4 && before[0] * before[1] == batch_[0]) return {before[0], before[1]};
    }
    if (axes.size() > 2) std::erase(axes, 1);
    while (axes.size() > 2) {
      axes[1] = axes[0] * axes[1];
      axes.erase(axes.begin());
    }
    axes.resize(2, 1);
    return axes;
  }

  // A factor's matrices along those two axes, transposed by `perm`.
  StatusOr<Node*> Stack(Node* x, const Shape& axes, Ints perm) {
    if (SwapsLastAxes(*x)) {
      x = x->operands[0];
      std::iter_swap(std::ranges::find(perm, 2), std::ranges::find(perm, 3));
    }
    const Shape& shape = x->type.shape;
    const Node* softmax = IsRowSoftmax(*x) && Shape(shape.begin(), shape.end() - 2) == batch_ &&
                                  uses_.contains(x) && uses_.at(x) == 1
                              ? x
                              : nullptr;
    Shape whole = batch_;
    whole.insert(whole.end(), {1, 1});
    ASSIGN_OR_RETURN(x, Expand(builder_, softmax ? x->operands[0] : x, whole));
    ASSIGN_OR_RETURN(x, Reshape(builder_, x, {axes[0], axes[1], shape.end()[-2], shape.back()}));
    // On a map, the softmax between two products has padded rows, which all three move as vectors.
    if (softmax) {
      Builder builder = builder_;
      builder.set_source(LabelOf(*softmax));
      ASSIGN_OR_RETURN(x, Transpose(builder, x, {0, 3, 1, 2}));
      ASSIGN_OR_RETURN(
          x, builder.Add(*softmax->op, {x}, {{attr::kAxes, Ints{1}}}, softmax->type.dtype));
      ASSIGN_OR_RETURN(x, Transpose(builder, x, {0, 2, 3, 1}));
    }
    return Transpose(builder_, x, perm);
  }

  // Each pair of matrices is a row of a batched conv.
  StatusOr<Node*> RowByRow() {
    const Shape axes = TwoAxes();
    ASSIGN_OR_RETURN(Node * map, Stack(a_, axes, {0, 3, 1, 2}));
    ASSIGN_OR_RETURN(Node * filter, Stack(b_, axes, {3, 2, 0, 1}));
    ASSIGN_OR_RETURN(Node * conv,
                     builder_.Add(Op(op::kBatchedConv), {map, filter},
                                  {{attr::kTf32, node_.get(attr::kTf32)}}, node_.type.dtype));
    return Transpose(builder_, conv, {0, 2, 3, 1});
  }

  Builder& builder_;
  const Node& node_;
  const NodeMap<int>& uses_;  // Before the pass.
  Node *a_ = node_.operands[0], *b_ = node_.operands[1];
  const Shape batch_{node_.type.shape.begin(), node_.type.shape.end() - 2};
  const Dim rows_ = node_.type.shape.end()[-2], columns_ = node_.type.shape.back();
  const Dim depth_ = b_->type.shape.end()[-2];
};

}  // namespace

Status LowerMatMul(Graph& graph, PassContext& context) {
  const NodeMap<int> uses = graph.CountUses();
  RETURN_IF_ERROR(RewriteEach(graph, [&](Builder& builder, const Node& node) -> StatusOr<Node*> {
    if (!node.is(op::kMatMul)) return nullptr;
    ASSIGN_OR_RETURN(Node * product, Lowering(builder, node, uses).Run(context));
    return Reshape(builder, product, node.type.shape);
  }));
  graph.RemoveDeadNodes();  // No later pass knows the op.
  return {};
}

}  // namespace detfuse
