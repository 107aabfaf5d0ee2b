#include "runtime/dim.h"

#include <bit>
#include <charconv>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/names.h"
#include "base/status.h"

namespace detfuse {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

int64_t FloorDiv(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

std::string Shortest(float number) {
  char digits[24];
  return {digits, std::to_chars(digits, std::end(digits), number).ptr};
}

// Of a function that only rises or only falls with each argument, while the other is fixed.
Interval AtCorners(Interval a, Interval b, const auto& function) {
  const auto [least, most] =
      std::minmax<int64_t>({function(a.least, b.least), function(a.least, b.most),
                            function(a.most, b.least), function(a.most, b.most)});
  return {least, most};
}

Interval Hull(Interval a, Interval b) {
  return {std::min(a.least, b.least), std::max(a.most, b.most)};
}

Interval RangeOf(dim::Function function, Interval a, Interval b) {
  using enum dim::Function;
  const auto apply = [&](int64_t x, int64_t y) { return dim::Apply(function, x, y); };
  if (a.least == a.most && b.least == b.most) return AtCorners(a, b, apply);
  if (function == kBroadcast)
    return a.least > 1 || a.most < 1 ? a : a.least == a.most ? b : Hull(a, b);
  if (function == kDivide && b.least < 1)
    return Hull({0, 0}, AtCorners(a, {1, std::max<int64_t>(b.most, 1)}, apply));
  if (function <= kFloatDiv) return AtCorners(a, b, apply);
  return {-kLargest, kLargest};
}

// The same for the values of floats. Ends that are infinite stand for anything, NaN included.
using Floats = std::pair<float, float>;
constexpr Floats kAnyFloat = {-INFINITY, INFINITY};

Floats RangeOf(dim::Function function, Floats a, Floats b) {
  if (function == dim::Function::kF32Div && b.first <= 0 && b.second >= 0) return kAnyFloat;
  Floats range = {INFINITY, -INFINITY};
  for (const float x : {a.first, a.second}) {
    for (const float y : {b.first, b.second}) {
      const float value = dim::FloatOf(dim::Apply(function, dim::BitsOf(x), dim::BitsOf(y)));
      if (!std::isfinite(x) || !std::isfinite(y) || !std::isfinite(value)) return kAnyFloat;
      range = {std::min(range.first, value), std::max(range.second, value)};
    }
  }
  return range;
}

bool Relates(int64_t value, Condition::Relation relation, int64_t bound) {
  switch (relation) {
    case Condition::Relation::kEquals:
      return value == bound;
    case Condition::Relation::kAtMost:
      return value <= bound;
    case Condition::Relation::kAtLeast:
      return value >= bound;
    case Condition::Relation::kMultipleOf:
      return value % bound == 0;
    case Condition::Relation::kBroadcastsTo:
      return value == 1 || value == bound;
  }
  return false;
}

std::string_view Words(Condition::Relation relation) {
  using enum Condition::Relation;
  constexpr Named<Condition::Relation> kWords[] = {{kEquals, ""},
                                                   {kAtMost, "at most "},
                                                   {kAtLeast, "at least "},
                                                   {kMultipleOf, "a multiple of "},
                                                   {kBroadcastsTo, "1 or "}};
  return NameIn(kWords, relation);
}

}  // namespace

int64_t SaturatingAdd(int64_t a, int64_t b) {
  return std::clamp<__int128>(static_cast<__int128>(a) + b, -kLargest, kLargest);
}

int64_t SaturatingMul(int64_t a, int64_t b) {
  return std::clamp<__int128>(static_cast<__int128>(a) * b, -kLargest, kLargest);
}

struct Dim::Atom {
  Function function;
  std::string text;  // Canonical, so it also orders and identifies atoms.
  std::vector<Dim> arguments;
  size_t hash = std::hash<std::string>()(text);

  int64_t Evaluate(const Bindings& bindings) const {
    if (function == Function::kSymbol) return bindings.at(text);
    return dim::Apply(function, arguments[0].Evaluate(bindings),
                      arguments.size() > 1 ? arguments[1].Evaluate(bindings) : 0);
  }
  static Floats RangeOfFloat(const Dim& bits, const Bindings& bindings, const Intervals& open) {
    if (bits.constant()) return {dim::FloatOf(bits.constant_), dim::FloatOf(bits.constant_)};
    const Atom* atom = bits.constant_ == 0 ? bits.OnlyAtom() : nullptr;
    if (atom && atom->function == Function::kF32) {
      const auto [least, most] = atom->arguments[0].Range(bindings, open);
      return most == kLargest || least == -kLargest ? kAnyFloat : Floats(least, most);
    }
    if (!atom || atom->function < Function::kF32Add) return kAnyFloat;
    return RangeOf(atom->function, RangeOfFloat(atom->arguments[0], bindings, open),
                   RangeOfFloat(atom->arguments[1], bindings, open));
  }
  Interval Range(const Bindings& bindings, const Intervals& open) const {
    if (function == Function::kF32Floor || function == Function::kF32Round) {
      const auto [least, most] = RangeOfFloat(arguments[0], bindings, open);
      if (least > -INFINITY && most < INFINITY)
        return {dim::Apply(function, dim::BitsOf(least), 0),
                dim::Apply(function, dim::BitsOf(most), 0)};
    }
    if (function != Function::kSymbol) {
      return RangeOf(function, arguments[0].Range(bindings, open),
                     arguments.size() > 1 ? arguments[1].Range(bindings, open) : Interval{});
    }
    if (const auto found = open.find(text); found != open.end()) return found->second;
    const auto found = bindings.find(text);
    return found == bindings.end() ? Interval{0, kLargest} : Interval{found->second, found->second};
  }
};

Dim Dim::Apply(Function function, std::string text, std::vector<Dim> arguments) {
  Dim dim;
  dim.Add({1, {std::make_shared<Atom>(Atom{function, std::move(text), std::move(arguments)})}});
  return dim;
}

Dim Dim::Symbol(const std::string& name) { return Apply(Function::kSymbol, name, {}); }

int Dim::Compare(const Term& a, const Term& b) {
  for (size_t i = 0; i < a.factors.size() && i < b.factors.size(); ++i) {
    if (a.factors[i] == b.factors[i]) continue;
    if (const int order = a.factors[i]->text.compare(b.factors[i]->text)) return order;
  }
  return static_cast<int>(a.factors.size()) - static_cast<int>(b.factors.size());
}

void Dim::Add(Term term) {
  if (term.coefficient == 0) return;
  const auto at = std::lower_bound(terms_.begin(), terms_.end(), term,
                                   [](const Term& a, const Term& b) { return Compare(a, b) < 0; });
  if (at == terms_.end() || Compare(*at, term) != 0) {
    terms_.insert(at, std::move(term));
    return;
  }
  at->coefficient = SaturatingAdd(at->coefficient, term.coefficient);
  if (at->coefficient == 0) terms_.erase(at);
}

size_t Dim::Hash() const {
  constexpr size_t kOdd = 0x9e3779b97f4a7c15;
  size_t hash = constant_;
  const auto mix = [&](size_t value) { hash = std::rotl(hash * kOdd, 29) + value; };
  for (const Term& term : terms_) {
    mix(term.coefficient);
    for (const auto& atom : term.factors) mix(atom->hash);
  }
  return hash;
}

// The atom of an expression of the form `atom + constant`.
const Dim::Atom* Dim::OnlyAtom() const {
  const bool single =
      terms_.size() == 1 && terms_[0].coefficient == 1 && terms_[0].factors.size() == 1;
  return single ? terms_[0].factors[0].get() : nullptr;
}

std::optional<int64_t> Dim::constant() const {
  return terms_.empty() ? std::optional(constant_) : std::nullopt;
}

std::optional<std::string> Dim::symbol() const {
  const Atom* atom = OnlyAtom();
  if (atom == nullptr || atom->function != Function::kSymbol || constant_ != 0) return {};
  return atom->text;
}

bool Dim::IsKnownMultipleOf(int64_t factor) const {
  return constant_ % factor == 0 && std::ranges::all_of(terms_, [&](const Term& term) {
           return term.coefficient % factor == 0;
         });
}

bool Dim::IsKnownNonNegative() const {
  int budget = 24;
  return IsNonNegativeByCases(budget);
}

// A least or a greatest is one of its arguments, and is bounded by both on one side.
bool Dim::IsNonNegativeByCases(int& budget) const {
  const auto atom_is = [&](const std::shared_ptr<const Atom>& atom) {
    const auto count = std::ranges::count_if(
        atom->arguments, [&](const Dim& it) { return it.IsNonNegativeByCases(budget); });
    return atom->function != Function::kF32Sub &&
           count >= std::ssize(atom->arguments) - (atom->function == Function::kMax);
  };
  const auto term_is = [&](const Term& term) {
    return term.coefficient > 0 && std::ranges::all_of(term.factors, atom_is);
  };
  if (constant_ >= 0 && std::ranges::all_of(terms_, term_is)) return true;
  if (budget <= 0) return false;
  for (const bool either : {true, false}) {
    for (const Term& term : terms_) {
      const Atom& atom = *term.factors[0];
      const bool bounded = (term.coefficient < 0) == (atom.function == Function::kMin);
      if (term.factors.size() > 1 || bounded != either ||
          (atom.function != Function::kMin && atom.function != Function::kMax))
        continue;
      Dim rest = *this;
      rest.Add({-term.coefficient, term.factors});
      const auto holds = [&](const Dim& argument) {
        budget -= 1;
        return budget >= 0 && (rest + argument * term.coefficient).IsNonNegativeByCases(budget);
      };
      return either ? std::ranges::any_of(atom.arguments, holds)
                    : std::ranges::all_of(atom.arguments, holds);
    }
  }
  return false;
}

void Dim::CollectSymbols(std::set<std::string>& names) const {
  for (const Term& term : terms_) {
    for (const auto& atom : term.factors) {
      if (atom->function == Function::kSymbol) names.insert(atom->text);
      for (const Dim& argument : atom->arguments) argument.CollectSymbols(names);
    }
  }
}

Dim::Terms Dim::terms() const {
  Terms all;
  for (const Term& term : terms_) {
    std::vector<Factor>& factors = all.emplace_back(term.coefficient, 0).second;
    for (const auto& atom : term.factors) {
      factors.push_back({static_cast<int>(atom->function),
                         atom->arguments.empty() ? atom->text : "", atom->arguments});
    }
  }
  return all;
}

Dim Dim::FromTerms(int64_t constant, const Terms& terms) {
  const auto build = [](const Factor& factor) {
    if (factor.arguments.empty()) return Symbol(factor.symbol);
    const Dim &a = factor.arguments.front(), &b = factor.arguments.back();
    const auto function = static_cast<Function>(factor.function);
    if (function == Function::kSymbol) return a;
    if (function == Function::kDivide) return Quotient(a, b);
    if (function == Function::kBroadcast) return Broadcast(a, b);
    if (function > Function::kFloatDiv) return InFloats(function, factor.arguments);
    if (function >= Function::kFloatMul)
      return Scale(a, dim::FloatOf(b.constant_), function == Function::kFloatDiv);
    return function == Function::kMin ? Min(a, b) : Max(a, b);
  };
  Dim sum = constant;
  for (const auto& [coefficient, factors] : terms) {
    Dim product = coefficient;
    for (const Factor& factor : factors) product = product * build(factor);
    sum = sum + product;
  }
  return sum;
}

Dim Dim::Substitute(const std::unordered_map<std::string, Dim>& values) const {
  Terms all = terms();
  for (auto& [coefficient, factors] : all) {
    for (Factor& factor : factors) {
      for (Dim& argument : factor.arguments) argument = argument.Substitute(values);
      if (values.contains(factor.symbol)) factor.arguments = {values.at(factor.symbol)};
    }
  }
  return FromTerms(constant_, all);
}

int64_t Dim::Complexity() const {
  int64_t count = 0;
  for (const Term& term : terms_) {
    ++count;
    for (const auto& atom : term.factors) {
      for (const Dim& argument : atom->arguments) count += argument.Complexity();
    }
  }
  return count;
}

int64_t Dim::Evaluate(const Bindings& bindings) const {
  int64_t sum = constant_;
  for (const Term& term : terms_) {
    int64_t product = term.coefficient;
    for (const auto& atom : term.factors)
      product = SaturatingMul(product, atom->Evaluate(bindings));
    sum = SaturatingAdd(sum, product);
  }
  return sum;
}

Interval Dim::Range(const Bindings& bindings, const Intervals& open) const {
  Interval sum{constant_, constant_};
  for (const Term& term : terms_) {
    Interval product{term.coefficient, term.coefficient};
    for (const auto& atom : term.factors)
      product = AtCorners(product, atom->Range(bindings, open), SaturatingMul);
    // An end that has overflowed stays open.
    sum.least = std::min(sum.least, product.least) == -kLargest
                    ? -kLargest
                    : SaturatingAdd(sum.least, product.least);
    sum.most = std::max(sum.most, product.most) == kLargest ? kLargest
                                                            : SaturatingAdd(sum.most, product.most);
  }
  return sum;
}

Dim operator+(const Dim& a, const Dim& b) {
  Dim sum = a;
  sum.constant_ = SaturatingAdd(a.constant_, b.constant_);
  for (const Dim::Term& term : b.terms_) sum.Add(term);
  return sum;
}

Dim operator*(const Dim& a, const Dim& b) {
  Dim product(SaturatingMul(a.constant_, b.constant_));
  for (const auto& y : b.terms_)
    product.Add({SaturatingMul(y.coefficient, a.constant_), y.factors});
  for (const auto& x : a.terms_) {
    product.Add({SaturatingMul(x.coefficient, b.constant_), x.factors});
    for (const auto& y : b.terms_) {
      Dim::Term term{SaturatingMul(x.coefficient, y.coefficient), {}};
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors),
                         [](const auto& p, const auto& q) { return p->text < q->text; });
      product.Add(std::move(term));
    }
  }
  return product;
}

Dim operator/(const Dim& a, int64_t divisor) {
  // Whole multiples of the divisor leave the division, so equal quotients get one form.
  Dim whole(FloorDiv(a.constant_, divisor));
  Dim rest(a.constant_ % divisor + (a.constant_ % divisor < 0 ? divisor : 0));
  for (const Dim::Term& term : a.terms_) {
    if (term.coefficient % divisor == 0) {
      whole.Add({term.coefficient / divisor, term.factors});
    } else {
      rest.Add(term);
    }
  }
  if (rest.terms_.empty()) return whole;
  if (const Dim::Atom* inner = rest.OnlyAtom();
      inner && inner->function == Dim::Function::kDivide && inner->arguments[1].constant()) {
    const int64_t first = inner->arguments[1].constant_;
    if (const int64_t both = SaturatingMul(first, divisor); both < kLargest) {
      return whole + (inner->arguments[0] + rest.constant_ * first) / both;
    }
  }
  const std::string text = rest.symbol() ? Cat(rest, "/", divisor) : Cat("(", rest, ")/", divisor);
  return whole + Dim::Apply(Dim::Function::kDivide, text, {rest, divisor});
}

std::optional<Dim> Dim::WithoutFactorsOf(const Term& divisor) const {
  if (constant_ != 0) return std::nullopt;
  Dim rest;
  for (const Term& term : terms_) {
    Term left{term.coefficient, {}};
    std::ranges::set_difference(term.factors, divisor.factors, std::back_inserter(left.factors),
                                [](const auto& p, const auto& q) { return p->text < q->text; });
    if (left.factors.size() + divisor.factors.size() != term.factors.size()) return std::nullopt;
    if (left.factors.empty()) {
      rest.constant_ = left.coefficient;
    } else {
      rest.Add(std::move(left));
    }
  }
  return rest;
}

Dim Quotient(const Dim& a, const Dim& divisor) {
  if (const auto number = divisor.constant()) return *number > 0 ? a / *number : 0;
  if (a == divisor) return 1;
  if (const Dim::Term& term = divisor.terms_[0];
      divisor.terms_.size() == 1 && divisor.constant_ == 0 && term.coefficient > 0) {
    if (const std::optional<Dim> rest = a.WithoutFactorsOf(term)) return *rest / term.coefficient;
  }
  return Dim::Apply(Dim::Function::kDivide, Cat("(", a, ")/(", divisor, ")"), {a, divisor});
}

Dim Min(const Dim& a, const Dim& b) {
  if (const auto difference = (a - b).constant()) return *difference < 0 ? a : b;
  return Dim::Apply(Dim::Function::kMin, Cat("min(", a, ",", b, ")"), {a, b});
}

Dim Max(const Dim& a, const Dim& b) {
  if (const auto difference = (a - b).constant()) return *difference < 0 ? b : a;
  return Dim::Apply(Dim::Function::kMax, Cat("max(", a, ",", b, ")"), {a, b});
}

Dim Broadcast(const Dim& a, const Dim& b) {
  const auto covers = [](const auto& self, const Dim& outer, const Dim& inner) -> bool {
    if (outer == inner || inner == 1) return true;
    const Dim::Atom* atom = outer.OnlyAtom();
    return atom && atom->function == Dim::Function::kBroadcast && outer.constant_ == 0 &&
           (self(self, atom->arguments[0], inner) || self(self, atom->arguments[1], inner));
  };
  if (covers(covers, a, b)) return a;
  if (covers(covers, b, a)) return b;
  // A constant other than 1 decides the result; the other side must then match it.
  if (a.constant()) return a;
  if (b.constant()) return b;
  const bool swap = ToString(b) < ToString(a);
  const Dim& first = swap ? b : a;
  const Dim& second = swap ? a : b;
  return Dim::Apply(Dim::Function::kBroadcast, Cat("broadcast(", first, ",", second, ")"),
                    {first, second});
}

Dim Scale(const Dim& a, float factor, bool divides) {
  const Dim::Function function = divides ? Dim::Function::kFloatDiv : Dim::Function::kFloatMul;
  const int64_t bits = std::bit_cast<int32_t>(factor);
  if (a.constant()) return dim::Apply(function, *a.constant(), bits);
  return Dim::Apply(function, Cat(divides ? "fdiv(" : "fmul(", a, ",", Shortest(factor), ")"),
                    {a, bits});
}

Dim InFloats(dim::Function function, const std::vector<Dim>& arguments) {
  if (IsConstant(arguments))
    return dim::Apply(function, arguments[0].constant_, arguments.back().constant_);
  const auto print = [&](const Dim& argument) {
    return argument.constant() && function > dim::Function::kF32
               ? Shortest(dim::FloatOf(argument.constant_))
               : ToString(argument);
  };
  return Dim::Apply(function,
                    Cat(NameIn(kFloatFunctions, function), "(", Join(arguments, ",", print), ")"),
                    arguments);
}

bool operator==(const Dim& a, const Dim& b) {
  return a.constant_ == b.constant_ &&
         std::ranges::equal(a.terms_, b.terms_, [](const Dim::Term& x, const Dim::Term& y) {
           return x.coefficient == y.coefficient && Dim::Compare(x, y) == 0;
         });
}

std::string ToString(const Dim& dim) {
  std::string text;
  for (const Dim::Term& term : dim.terms_) {
    const bool alone = term.coefficient == 1 && term.factors.size() == 1;
    text += term.coefficient < 0 ? "-" : text.empty() ? "" : "+";
    if (std::abs(term.coefficient) != 1) text += Cat(std::abs(term.coefficient), "*");
    text += Join(term.factors, "*", [&](const auto& atom) {
      const bool bare = alone || atom->function != Dim::Function::kDivide;
      return bare ? atom->text : Cat("(", atom->text, ")");
    });
  }
  if (text.empty() || dim.constant_ < 0) return Cat(text, dim.constant_);
  return dim.constant_ == 0 ? text : Cat(text, "+", dim.constant_);
}

bool IsConstant(const Shape& shape) {
  return std::ranges::all_of(shape, [](const Dim& dim) { return dim.constant().has_value(); });
}

std::set<std::string> SymbolsOf(const Shape& shape) {
  std::set<std::string> names;
  for (const Dim& extent : shape) extent.CollectSymbols(names);
  return names;
}

Dim Product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), Dim(1), std::multiplies());
}

std::optional<bool> Condition::Decide() const {
  if (value.constant() && bound.constant()) return Holds({});
  if (relation == Relation::kMultipleOf) {
    return value.IsKnownMultipleOf(*bound.constant()) ? std::optional(true) : std::nullopt;
  }
  if (relation == Relation::kBroadcastsTo) {
    return value == 1 || value == bound ? std::optional(true) : std::nullopt;
  }
  const auto difference = (value - bound).constant();
  return difference ? std::optional(Relates(*difference, relation, 0)) : std::nullopt;
}

std::optional<bool> Condition::Decide(const Bindings& bindings, const Intervals& open) const {
  const Interval a = value.Range(bindings, open), b = bound.Range(bindings, open);
  if (a.least == a.most && b.least == b.most) return Relates(a.least, relation, b.least);
  if (relation == Relation::kMultipleOf || relation == Relation::kBroadcastsTo)
    return a == Interval{1, 1} && relation == Relation::kBroadcastsTo ? true : Decide();
  const auto [least, most] = (value - bound).Range(bindings, open);
  if (Relates(least, relation, 0) && Relates(most, relation, 0)) return true;
  const bool never =
      (least > 0 && relation != Relation::kAtLeast) || (most < 0 && relation != Relation::kAtMost);
  return never ? std::optional(false) : std::nullopt;
}

bool Condition::Holds(const Bindings& bindings) const {
  return Relates(value.Evaluate(bindings), relation, bound.Evaluate(bindings));
}

std::string Condition::Failure(const Bindings& bindings) const {
  return Condition{subject, value.Evaluate(bindings), relation, bound.Evaluate(bindings)}.Failure();
}

std::string Condition::Failure() const {
  const std::string found = value == kLargest ? "past 2^63" : ToString(value);
  return Cat(subject, " is ", found, " but must be ", Words(relation), bound);
}

std::string ToString(const Condition& condition) {
  return Cat(condition.subject, " is ", Words(condition.relation), condition.bound);
}

}  // namespace detfuse
