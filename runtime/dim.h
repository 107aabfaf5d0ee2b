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

namespace detfuse {

using Bindings = std::unordered_map<std::string, int64_t>;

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
  friend bool operator==(const Dim& a, const Dim& b);
  friend std::string ToString(const Dim& dim);

 private:
  // Files hold these numbers. The last two take the bits of a float as their second argument.
  enum class Function { kSymbol, kDivide, kMin, kMax, kBroadcast, kFloatMul, kFloatDiv };
  struct Atom;
  struct Term {
    int64_t coefficient;
    std::vector<std::shared_ptr<const Atom>> factors;  // Sorted by their text.
  };

  static Dim Apply(Function function, std::string text, std::vector<Dim> arguments);
  static int Compare(const Term& a, const Term& b);
  const Atom* OnlyAtom() const;
  std::optional<Dim> WithoutFactorsOf(const Term& divisor) const;
  void Add(Term term);

  int64_t constant_;
  std::vector<Term> terms_;  // Sorted by their factors; no coefficient is 0.
};

using Shape = std::vector<Dim>;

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
