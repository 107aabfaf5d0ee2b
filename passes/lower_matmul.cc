#include "ops/interpreter.h"
#include "ops/ops.h"
#include "ops/view_builder.h"
#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

class Lowering {
 public:
  Lowering(Builder& builder, const Node& node) : builder_(builder), node_(node) {}

  // The result's elements, in some shape.
  StatusOr<Node*> Run(PassContext& context) {
    const Shape& b = b_->type.shape;
    if (Product({b.begin(), b.end() - 2}) == 1) {
      Node* map = FlattenedMap(context);
      return map && context.MayRewrite("flatten-conv", {&node_}) ? OverWholeMap(map) : OverPixels();
    }
    if (Product(batch_).constant().value_or(0) > 0) return InGroups(*Product(batch_).constant());
    context.refusals.emplace_back("lower-matmul", Nodes{&node_},
                                  Cat("its second operand has a batch of ", Product(batch_),
                                      " matrices, which is not a fixed number"));
    return AsSum();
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

  StatusOr<Node*> Conv(Node* map, const Shape& filter_shape, int64_t groups) {
    // Without an axis of groups, the transpose of a Gemm's weight cancels.
    const bool plain = groups == 1 && IsConstantExpression(*b_);
    ASSIGN_OR_RETURN(Node * filter,
                     plain ? Rearrange(b_, {depth_, columns_}, {1, 0}, filter_shape)
                           : Rearrange(b_, {groups, depth_, columns_}, {0, 2, 1}, filter_shape));
    return builder_.Add(Op(op::kConv), {map, filter},
                        {{attr::kGroups, groups}, {attr::kTf32, node_.get(attr::kTf32)}},
                        node_.type.dtype);
  }

  StatusOr<Node*> OverWholeMap(Node* map) {
    const Shape& shape = map->type.shape;
    return Conv(map, {columns_, shape[1], shape[2], shape[3]}, 1);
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
    ASSIGN_OR_RETURN(Node * conv, Conv(map, {columns_, depth_, 1, 1}, 1));
    return Transpose(builder_, conv, {0, 2, 3, 1});
  }

  Shape WithBatch(const Shape& tail) const {
    Shape shape = batch_;
    shape.insert(shape.end(), tail.begin(), tail.end());
    return shape;
  }

  // Each pair of matrices is one of a conv's groups.
  StatusOr<Node*> InGroups(int64_t groups) {
    ASSIGN_OR_RETURN(a_, Expand(builder_, a_, WithBatch({1, 1})));
    ASSIGN_OR_RETURN(b_, Expand(builder_, b_, WithBatch({1, 1})));
    ASSIGN_OR_RETURN(Node * map, Rearrange(a_, {groups, rows_, depth_}, {1, 0, 2},
                                           {rows_, depth_ * groups, 1, 1}));
    ASSIGN_OR_RETURN(Node * conv, Conv(map, {columns_ * groups, depth_, 1, 1}, groups));
    return Rearrange(conv, {rows_, groups, columns_}, {1, 0, 2}, {groups, rows_, columns_});
  }

  // The products become the prologue of their sum.
  StatusOr<Node*> AsSum() {
    Shape a = a_->type.shape, b = b_->type.shape;
    a.back() = depth_;
    a.emplace_back(1);
    b.insert(b.end() - 2, 1);
    ASSIGN_OR_RETURN(a_, Reshape(builder_, a_, a));
    ASSIGN_OR_RETURN(b_, Reshape(builder_, b_, b));
    ASSIGN_OR_RETURN(Node * products, builder_.Add(Op(op::kMul), {a_, b_}, {}, DType::kF32));
    return builder_.Add(
        Op(op::kReduce), {products},
        {{attr::kAxes, Ints{node_.type.rank() - 1}}, {attr::kReduceMode, ReduceMode::kSum}},
        node_.type.dtype);
  }

  Builder& builder_;
  const Node& node_;
  Node *a_ = node_.operands[0], *b_ = node_.operands[1];
  const Shape batch_{node_.type.shape.begin(), node_.type.shape.end() - 2};
  const Dim rows_ = node_.type.shape.end()[-2], columns_ = node_.type.shape.back();
  const Dim depth_ = b_->type.shape.end()[-2];
};

}  // namespace

Status LowerMatMul(Graph& graph, PassContext& context) {
  RETURN_IF_ERROR(RewriteEach(graph, [&](Builder& builder, const Node& node) -> StatusOr<Node*> {
    if (!node.is(op::kMatMul)) return nullptr;
    ASSIGN_OR_RETURN(Node * product, Lowering(builder, node).Run(context));
    return Reshape(builder, product, node.type.shape);
  }));
  graph.RemoveDeadNodes();  // No later pass knows the op.
  return {};
}

}  // namespace detfuse
