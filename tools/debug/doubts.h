// The elements of the interpreter's values that a right device may give otherwise, since a
// comparison or a rounding before them was a close call.
#pragma once

#include <array>

#include "ir/graph.h"

namespace detfuse {

class Doubts {
 public:
  explicit Doubts(double tolerance) : tolerance_(tolerance) {}

  /// Works out a node's doubts from its operands'. The nodes come in order. With `bound_products`,
  /// those of a conv or a matrix product cover all that its map's may add up to.
  Status Add(const Node& node, const std::vector<Tensor>& operands, const Tensor& value,
             const Bindings& bindings, bool bound_products);
  void Forget(const Node& node) { doubts_.erase(&node); }

  bool Has(const Node& node) const { return doubts_.contains(&node); }
  /// Whether a device may compute it a little differently.
  bool Rounded(const Node& node) const { return rounded_.contains(&node); }

  /// Whether `got` is `own`, the node's value, but for its doubts. Floats may be off by `allowed`.
  bool Admits(const Node& node, const Numbers& own, const Numbers& got, double allowed) const;
  /// `own`, but each element in doubt is the outcome that is nearest to that of `got`.
  StatusOr<Tensor> Nearest(const Node& node, const Tensor& own, const Tensor& got) const;

 private:
  struct Doubt {
    int64_t at;  // In row-major order.
    double low, high;
  };
  using Ends = std::array<Tensor, 2>;  // A value if all its close calls go down, and up.

  StatusOr<Ends> EndsOf(const Node& node, const Tensor& value, double share) const;

  double tolerance_;
  NodeSet rounded_;
  NodeMap<std::vector<Doubt>> doubts_;
};

}  // namespace detfuse
