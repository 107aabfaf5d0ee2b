// Integer expressions over named symbols, and conditions on them.
//
// One type serves shapes, strides, addresses, grid sizes and kernel arguments, so a plan is
// nothing but expressions to evaluate once its symbols are known.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/names.h"
#include "runtime/device/dim_function.cuh"

namespace detfuse {

using Bindings = std::unordered_map<std::string, int64_t>;

struct Interval {
  int64_t least, most;

  bool operator==(const Interval&) const = default;
};
/// For the symbols of which only that much is known.
using Intervals = std::unordered_map<std::string, Interval>;

/// Arithmetic that stops at the ends of the range, so that a limit check catches any overflow.
int64_t SaturatingAdd(int64_t a, int64_t b);
int64_t SaturatingMul(int64_t a, int64_t b);

/// A polynomial in symbols, floor divisions and a few functions. It is kept in a canonical form,
/// so `==` proves equality for every binding; expressions that differ may still be equal.
class Dim {
 public:
  Dim(int64_t constant = 0) : constant_(constant) {}
  static Dim Symbol(const std::string& name);

  std::optional<int64_t> constant() const;
  int64_t constant_term() const { return constant_; }
  /// The name, if the expression is one bare symbol.
  std::optional<std::string> symbol() const;
  bool IsKnownMultipleOf(int64_t factor) const;
  /// Whether it cannot be negative while no symbol is.
  bool IsKnownNonNegative() const;
  void CollectSymbols(std::set<std::string>& names) const;
  /// With the symbols that `values` has replaced.
  Dim Substitute(const std::unordered_map<std::string, Dim>& values) const;
  /// The number of terms, nested ones included.
  int64_t Complexity() const;

  /// The expression taken apart, as a file stores it. A factor is a symbol or a function of two.
  struct Factor {
    int function;
    std::string symbol;
    std::vector<Dim> arguments;
  };
  using Terms = std::vector<std::pair<int64_t, std::vector<Factor>>>;
  Terms terms() const;
  static Dim FromTerms(int64_t constant, const Terms& terms);

  /// Every symbol must be bound.
  int64_t Evaluate(const Bindings& bindings) const;
  /// Holds every value that it can have, and perhaps more. A symbol lies in its interval if it has
  /// one, is else its binding, and with neither may be anything that is not negative.
  Interval Range(const Bindings& bindings, const Intervals& open) const;
  /// The top of that range. Without intervals, every symbol must be bound.
  int64_t Most(const Bindings& bindings, const Intervals& open) const {
    return open.empty() ? Evaluate(bindings) : Range(bindings, open).most;
  }

  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }
  friend Dim operator*(const Dim& a, const Dim& b);
  /// Rounds down. `divisor` must be positive.
  friend Dim operator/(const Dim& a, int64_t divisor);
  /// Rounds down. Where `divisor` is not positive, the value means nothing.
  friend Dim Quotient(const Dim& a, const Dim& divisor);
  friend Dim Min(const Dim& a, const Dim& b);
  friend Dim Max(const Dim& a, const Dim& b);
  /// The extent that two broadcast together give: `b` where `a` is 1, else `a`.
  friend Dim Broadcast(const Dim& a, const Dim& b);
  /// `a * factor`, or `a / factor`, computed in fp32 and then rounded down.
  friend Dim Scale(const Dim& a, float factor, bool divides);
  /// One of `kFloatFunctions`, by which exporters' arithmetic on sizes is followed exactly.
  friend Dim InFloats(dim::Function function, const std::vector<Dim>& arguments);
  friend bool operator==(const Dim& a, const Dim& b);
  friend std::string ToString(const Dim& dim);
  template <class State>
  friend State AbslHashValue(State state, const Dim& dim) {
    return State::combine(std::move(state), dim.Hash());
  }

 private:
  using Function = dim::Function;
  struct Atom;
  struct Term {
    int64_t coefficient;
    std::vector<std::shared_ptr<const Atom>> factors;  // Sorted by their text.
  };

  static Dim Apply(Function function, std::string text, std::vector<Dim> arguments);
  static int Compare(const Term& a, const Term& b);
  size_t Hash() const;
  const Atom* OnlyAtom() const;
  std::optional<Dim> WithoutFactorsOf(const Term& divisor) const;
  void Add(Term term);
  bool IsNonNegativeByCases(int& budget) const;

  int64_t constant_;
  std::vector<Term> terms_;  // Sorted by their factors; no coefficient is 0.
};

using Shape = std::vector<Dim>;

inline constexpr Named<dim::Function> kFloatFunctions[] = {
    {dim::Function::kF64Ratio, "f64ratio"}, {dim::Function::kF64Scale, "f64scale"},
    {dim::Function::kF32, "f32"},           {dim::Function::kF32Floor, "f32floor"},
    {dim::Function::kF32Round, "f32round"}, {dim::Function::kF32Add, "f32add"},
    {dim::Function::kF32Sub, "f32sub"},     {dim::Function::kF32Mul, "f32mul"},
    {dim::Function::kF32Div, "f32div"},     {dim::Function::kF32Min, "f32min"},
    {dim::Function::kF32Max, "f32max"}};
Dim InFloats(dim::Function function, const std::vector<Dim>& arguments);
inline size_t CountArguments(dim::Function function) {
  if (function == dim::Function::kSymbol) return 0;
  return function >= dim::Function::kF32 && function <= dim::Function::kF32Round ? 1 : 2;
}

inline Dim CeilDiv(const Dim& a, int64_t divisor) { return (a + (divisor - 1)) / divisor; }
inline Dim RoundUp(const Dim& a, int64_t unit) { return CeilDiv(a, unit) * unit; }
Dim Product(const Shape& shape);
bool IsConstant(const Shape& shape);
std::set<std::string> SymbolsOf(const Shape& shape);

/// A relation between two expressions: a guard, or a requirement.
struct Condition {
  enum class Relation { kEquals, kAtMost, kAtLeast, kMultipleOf, kBroadcastsTo };

  std::string subject;  // What `value` is, for messages: "the length of the bias".
  Dim value;
  Relation relation;
  Dim bound;  // A positive constant for kMultipleOf.

  /// Whether it holds, if that is the same for every binding and can be proved.
  std::optional<bool> Decide() const;
  /// The same for every value in the symbols' ranges, which are as in `Dim::Range`.
  std::optional<bool> Decide(const Bindings& bindings, const Intervals& open) const;
  bool Holds(const Bindings& bindings) const;
  /// "the length of the bias is 7 but must be 8".
  std::string Failure(const Bindings& bindings) const;
  /// The same, with the expressions unevaluated.
  std::string Failure() const;
};

inline bool AllHold(const std::vector<Condition>& conditions, const Bindings& bindings) {
  return std::ranges::all_of(conditions,
                             [&](const Condition& test) { return test.Holds(bindings); });
}

/// "the length of the bias is 8".
std::string ToString(const Condition& condition);

}  // namespace detfuse
