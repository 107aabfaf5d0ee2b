// Einsum, as transposes, sums and matrix products.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "frontend/onnx/node.h"

namespace detfuse {
namespace {

// A tensor with a label for each axis. Those of an ellipsis are digits, counted from its end.
struct Factor {
  Node* value;
  std::string labels;

  Shape Extents(const std::string& wanted) const {
    return ListOf(wanted, [&](char label) { return value->type.shape[labels.find(label)]; });
  }
};

// Those of `labels` that `others` has, or lacks.
std::string Among(std::string labels, const std::string& others, bool among = true) {
  std::erase_if(labels, [&](char label) { return Contains(others, label) != among; });
  return labels;
}

StatusOr<std::string> ReadLabels(const std::string& term, int64_t spanned) {
  const size_t dots = term.find("...");
  std::string labels = term;
  if (dots != std::string::npos) labels.erase(dots, 3);
  const bool letters = std::ranges::all_of(labels, absl::ascii_isalpha);
  if (!letters || std::set(labels.begin(), labels.end()).size() != labels.size())
    return InvalidArgumentError("the term ", Quoted(term), " must be of letters that differ");
  for (int i = 0; dots != std::string::npos && i < spanned; ++i) labels.insert(dots, 1, '0' + i);
  return labels;
}

// It sums over the axes that are not wanted, and puts the others in that order.
StatusOr<Node*> Arrange(const Import& node, Factor x, const std::string& wanted) {
  const auto axes = [&](const std::string& labels) {
    return ListOf(labels, [&](char label) { return static_cast<int64_t>(x.labels.find(label)); });
  };
  const std::string summed = Among(x.labels, wanted, false);
  if (!summed.empty()) {
    const Shape kept = x.Extents(Among(x.labels, wanted));
    ASSIGN_OR_RETURN(
        x.value, node.Add(op::kReduce, {x.value},
                          {{attr::kAxes, axes(summed)}, {attr::kReduceMode, ReduceMode::kSum}}));
    ASSIGN_OR_RETURN(x.value, node.Reshape(x.value, kept));
    x.labels = Among(x.labels, wanted);
  }
  return x.labels == wanted ? x.value : node.Transpose(x.value, axes(wanted));
}

// `needed` are the labels of the result and of later factors.
StatusOr<Factor> Multiply(const Import& node, Factor a, Factor b, const std::string& needed) {
  const std::string shared = Among(a.labels, b.labels), batch = Among(shared, needed);
  const std::string rows = Among(Among(a.labels, shared, false), needed),
                    columns = Among(Among(b.labels, shared, false), needed);
  std::string depth = Among(shared, needed, false);
  // An extent of 1 broadcasts, so the other factor is summed alone.
  std::erase_if(depth, [&](char label) {
    return a.Extents({label}) == Shape{1} || b.Extents({label}) == Shape{1};
  });
  const auto matrices = [&](const Factor& x, const std::string& down,
                            const std::string& across) -> StatusOr<Node*> {
    ASSIGN_OR_RETURN(Node * ordered, Arrange(node, x, batch + down + across));
    Shape shape = x.Extents(batch);
    shape.insert(shape.end(), {Product(x.Extents(down)), Product(x.Extents(across))});
    return node.Reshape(ordered, shape);
  };
  ASSIGN_OR_RETURN(Node * left, matrices(a, rows, depth));
  ASSIGN_OR_RETURN(Node * right, matrices(b, depth, columns));
  ASSIGN_OR_RETURN(Node * product, node.Add(depth.empty() ? op::kMul : op::kMatMul, {left, right}));
  Shape shape(product->type.shape.begin(), product->type.shape.end() - 2);
  for (const Shape& own : {a.Extents(rows), b.Extents(columns)})
    shape.insert(shape.end(), own.begin(), own.end());
  ASSIGN_OR_RETURN(product, node.Reshape(product, shape));
  return Factor{product, batch + rows + columns};
}

StatusOr<Node*> Einsum(Import& node) {
  const Import::Proto* stated = node.Read("equation", Import::Proto::STRING);
  std::string equation = stated ? stated->s : "";
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::vector<std::string> terms = absl::StrSplit(equation.substr(0, arrow), ',');
  if (terms.size() != node.inputs.size())
    return InvalidArgumentError("its equation needs a term for each of ", node.inputs.size(),
                                " inputs");
  std::vector<Factor> factors;
  std::string all;
  int64_t spanned = 0;
  for (size_t i = 0; i < terms.size(); ++i) {
    const int64_t own = node.rank(i) - std::ranges::count_if(terms[i], absl::ascii_isalpha);
    ASSIGN_OR_RETURN(const std::string labels, ReadLabels(terms[i], own));
    if (std::ssize(labels) != node.rank(i))
      return InvalidArgumentError("the term ", Quoted(terms[i]), " does not fit ",
                                  node.inputs[i]->type);
    factors.push_back({node.inputs[i], labels});
    all += labels;
    spanned = std::max(spanned, own);
  }
  std::string once = "...";
  for (const char label : std::set(all.begin(), all.end())) {
    if (absl::ascii_isalpha(label) && std::ranges::count(all, label) == 1) once += label;
  }
  ASSIGN_OR_RETURN(
      const std::string result,
      ReadLabels(arrow == std::string::npos ? once : equation.substr(arrow + 2), spanned));
  if (Among(result, all) != result)
    return InvalidArgumentError("its result has a letter that no input has");
  Factor product = factors[0];
  all.erase(0, product.labels.size());
  for (size_t i = 1; i < factors.size(); ++i) {
    all.erase(0, factors[i].labels.size());
    ASSIGN_OR_RETURN(product, Multiply(node, product, factors[i], result + all));
  }
  return Arrange(node, product, result);
}

}  // namespace

OnnxRules EinsumRules() {
  return {{"Einsum",
           {1, kAnyInputs, Einsum, "matmul, reduce, transpose",
            "Only floats can be summed. Diagonals, such as `ii->i`, are not supported"}}};
}

}  // namespace detfuse
