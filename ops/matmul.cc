// The matrix product.
#include "base/parallel.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

StatusOr<Shape> MatMulShape(const Node& node, Decision& valid) {
  std::vector<Shape> batches;
  for (const Node* operand : node.operands) {
    const Shape& shape = operand->type.shape;
    RETURN_IF_ERROR(CheckFloat(*operand, "operands", std::max<int>(shape.size(), 2)));
    batches.emplace_back(shape.begin(), shape.end() - 2);
  }
  const Shape &a = node.operands[0]->type.shape, &b = node.operands[1]->type.shape;
  valid.Require({"the length of a row of the first operand", a.back(), Condition::Relation::kEquals,
                 b.end()[-2]});
  Shape shape = BroadcastShapes(batches, valid);
  shape.insert(shape.end(), {a.end()[-2], b.back()});
  return shape;
}

void EvaluateMatMul(Evaluation& e) {
  const int64_t rows = e.result.shape.end()[-2], columns = e.result.shape.back();
  const int64_t depth = e.operands[0].shape.back();
  float* out = e.result.as<float>();
  const Tensor left = Broadcast(e.operands[0], e.result.shape),
               right = Broadcast(e.operands[1], e.result.shape);
  ForEachIndex({e.result.shape.begin(), e.result.shape.end() - 2}, [&](const Ints& batch) {
    const float *a = &left.at<float>(batch), *b = &right.at<float>(batch);
    ParallelFor(rows, e.threads, [&](int64_t row) {
      std::vector<double> sums(columns);
      for (int64_t k = 0; k < depth; ++k) {
        const double factor = a[row * depth + k];
        for (int64_t column = 0; column < columns; ++column)
          sums[column] += factor * b[k * columns + column];
      }
      std::ranges::copy(sums, out + row * columns);
    });
    out += rows * columns;
  });
}

}  // namespace

std::vector<OpDef> MatMulOps() {
  return {OpDef(op::kMatMul, OpKind::kComposite, "a, b",
                "Of rank 2 or more; the leading axes broadcast. It runs as a conv",
                {{attr::kTf32, false}}, MatMulShape, EvaluateMatMul, kMultiplies)};
}

}  // namespace detfuse
