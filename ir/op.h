// What the definition of an op holds. The definitions themselves are in `ops/`.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/formula.h"
#include "runtime/tensor.h"

namespace detfuse {

struct Node;

/// A string is one word from a fixed list.
using Attribute = std::variant<bool, int64_t, float, std::string, Ints>;
using Attributes = std::map<std::string, Attribute>;

struct AttributeDef {
  std::string name;
  Attribute fallback;  // Also fixes the type.
  std::vector<std::string> words = {};
};

/// What a shape rule needs of the symbols' values.
class Requirements {
 public:
  /// Fails if `condition` can never hold, and keeps it if only a call can tell.
  Status Add(Condition condition) {
    const std::optional<bool> holds = condition.Decide();
    if (holds == false) return Invalid(condition.Failure());
    if (!holds) open_.push_back(std::move(condition));
    return {};
  }
  const std::vector<Condition>& open() const { return open_; }

 private:
  std::vector<Condition> open_;
};

/// One evaluation of an op on the host. Tensors are row-major, and floats are fp32.
struct Evaluation {
  const Node& node;
  std::vector<Tensor> operands;
  Tensor result;
  int threads = 1;
  int64_t invalid_boxes = 0;
};

enum class OpKind {
  kInput,
  kConstant,
  kPointwise,  // Operands broadcast to the result.
  kView,       // Renames elements and computes nothing.
  kAnchor,     // Needs a kernel of its own, which a pointwise epilogue may share.
};

struct OpDef {
  std::string name;
  OpKind kind;
  int min_operands = 0;
  int max_operands = 0;
  std::vector<AttributeDef> attributes = {};
  /// Checks operands and attributes, and gives the result's shape.
  StatusOr<Shape> (*shape)(const Node&, Requirements&) = nullptr;
  /// The reference semantics.
  void (*evaluate)(Evaluation&) = nullptr;
  /// The operand whose type the result takes by default. An anchor's feature map.
  int data_operand = 0;

  // Pointwise ops only.
  std::optional<Formula> formula = {};
  /// If given, the names of the operands after the first: vectors that run along its axis 1.
  std::vector<std::string> per_channel = {};
};

using OpTable = std::map<std::string, OpDef, std::less<>>;

}  // namespace detfuse
