// What the definition of an op holds. The definitions themselves are in `ops/`.
#pragma once

#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/names.h"
#include "ir/decision.h"
#include "ir/formula.h"
#include "runtime/tensor.h"

namespace detfuse {

class Builder;
struct Node;

using Numbers = std::vector<float>;

/// A string is one word from a fixed list. A `Dim` may hold the graph's symbols.
using Attribute = std::variant<bool, int64_t, float, std::string, Ints, Numbers, Dim, Shape>;

/// The handle of an attribute, which knows its type.
template <class T>
struct AttributeId {
  const char* name;

  Attribute Encode(T value) const { return value; }
  const T& Decode(const Attribute& value) const { return std::get<T>(value); }
};

/// An enumerator is held as its word.
template <class T>
  requires std::is_enum_v<T>
struct AttributeId<T> {
  const char* name;
  std::span<const Named<T>> words;

  Attribute Encode(T value) const { return std::string(NameIn(words, value)); }
  T Decode(const Attribute& value) const { return *FromName(words, std::get<std::string>(value)); }
};

/// An attribute with a value. In an `OpDef` that is its default.
struct AttributeDef {
  std::string name;
  Attribute value;
  std::vector<std::string> words;

  template <class T>
  AttributeDef(const AttributeId<T>& id, std::type_identity_t<T> given)
      : name(id.name), value(id.Encode(std::move(given))) {
    if constexpr (std::is_enum_v<T>) words = NamesIn(id.words);
  }
};

struct Attributes : std::map<std::string, Attribute> {
  Attributes() = default;
  Attributes(std::initializer_list<AttributeDef> given) {
    for (const AttributeDef& attribute : given) emplace(attribute.name, attribute.value);
  }

  template <class T>
  decltype(auto) get(const AttributeId<T>& id) const {
    return id.Decode(at(id.name));
  }
  template <class T>
  void Set(const AttributeId<T>& id, std::type_identity_t<T> value) {
    (*this)[id.name] = id.Encode(std::move(value));
  }
};

/// Calls `visit` with each `Dim` in some `Attributes`, which it may change if they are not const.
void ForEachExtent(auto& attributes, const auto& visit) {
  for (auto& [name, value] : attributes) {
    if (auto* extent = std::get_if<Dim>(&value)) visit(*extent);
    if (auto* shape = std::get_if<Shape>(&value)) std::ranges::for_each(*shape, visit);
  }
}

/// The handle of an op.
struct OpId {
  std::string_view name;

  constexpr explicit OpId(std::string_view name) : name(name) {}
  operator std::string() const { return std::string(name); }
};

/// One evaluation of an op on the host. Tensors are row-major, of fp32 or 64-bit integers.
struct Evaluation {
  const Node& node;
  const Bindings& bindings;
  std::vector<Tensor> operands;
  Tensor result;
  int threads = 1;
  int64_t invalid_boxes = 0, bad_indices = 0;
  /// An op that defines a count gets a result with room for its bound, and says here how many rows
  /// it filled.
  int64_t count = 0;
};

enum class OpKind {
  kInput,
  kConstant,
  kPointwise,  // Operands broadcast to the result.
  kView,       // Renames elements and computes nothing.
  kAnchor,     // Needs a kernel of its own, which a pointwise epilogue may share.
  kSampler,    // Reads a few elements of its operand from memory for each result, in any kernel.
  kComposite,  // Has no kernel: a pass writes it in simpler ops.
  kOpaque,     // Only the host can compute it. Its extents may be new symbols.
};

/// The types that a pointwise op takes. It computes in fp32 if any operand is a float.
enum class Takes {
  kFloats,
  kIntegers,
  kEither,  // All floats or all integers. Operands before the data operand are free.
  kAny,     // And its result may be of any type.
};

/// What passes ask about an op.
enum Trait {
  kConvolves = 1,    // Its first two operands are its map and its filter, which is KCRS.
  kMultiplies = 2,   // It sums products of its first two operands, and has the attribute `tf32`.
  kPools = 4,        // It slides a window over each channel.
  kReduces = 8,      // It takes a statistic of every row of its operand.
  kConverts = 16,    // A view whose type may differ from its operands'.
  kMonotonic = 32,   // With its other operands fixed, it only rises or only falls with any one.
  kWhole = 64,       // Its results are whole numbers.
  kActivates = 128,  // A composite op that, like a pointwise one, takes each element alone.
  kAllowsPrologue = 256,  // A family may compute its map as it reads it.
  kIndexes = 512,         // It reads or writes at computed indices, which may be out of range.
};

inline constexpr int kAnyCount = std::numeric_limits<int>::max();

/// As the manual shows them: "map, filter, [mask]". Those from the first `[` or `...` on may be
/// left out, and `...` stands for any number.
struct Operands {
  Operands(const char* list = "");

  std::string names;
  int least, most;
};

struct OpDef {
  std::string name;
  OpKind kind;
  Operands operands = {};
  std::string summary = {};  // For the manual.
  std::vector<AttributeDef> attributes = {};
  /// Checks operands and attributes, and gives the result's shape. What it needs of extents it
  /// requires of `valid`, where a no is an error that comes before any that it returns.
  StatusOr<Shape> (*shape)(const Node&, Decision& valid) = nullptr;
  /// The reference semantics.
  void (*evaluate)(Evaluation&) = nullptr;
  int traits = 0;
  /// The operand whose type the result takes by default. An anchor's feature map.
  int data_operand = 0;
  /// How many maps an anchor reads from that one on, if it may be several.
  int (*count_maps)(const Node&) = nullptr;
  /// Builds the value of a composite op from simpler ones, which are not composite themselves.
  StatusOr<Node*> (*decompose)(Builder&, const Node&) = nullptr;

  /// If given, the op defines a count: a new symbol, which is its attribute `count` and the extent
  /// of axis 0 of its result. This is the most that it can be.
  Dim (*bound)(const Node&) = nullptr;

  // Pointwise ops only.
  std::optional<Formula> formula = {};
  Takes takes = Takes::kFloats;
  std::optional<DType> result = {};  // Replaces the data operand's type as the default.
  /// If given, the names of the operands after the first: vectors that run along its axis 1.
  std::vector<std::string> per_channel = {};
};

using OpTable = std::map<std::string, OpDef, std::less<>>;

}  // namespace detfuse
