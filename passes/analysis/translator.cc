#include "passes/analysis/translator.h"

#include "absl/strings/ascii.h"
#include "ir/lexer.h"

namespace detfuse {
namespace {

Dim ProductOf(const std::vector<Dim::Factor>& factors) { return Dim::FromTerms(0, {{1, factors}}); }

// The two sides, if it is one division by a number.
std::optional<std::pair<Dim, int64_t>> AsDivision(const Dim& extent) {
  const std::vector<Dim> sides = extent.terms()[0].second[0].arguments;
  const int64_t divisor = sides.empty() ? 0 : sides[1].constant().value_or(0);
  if (divisor < 1 || sides[0] / divisor != extent) return std::nullopt;
  return std::pair(sides[0], divisor);
}

}  // namespace

void ExtentTranslator::Learn(const Dim& outer, const Dim& inner) {
  if (outer.constant() || !known_.try_emplace(Cat(outer), inner).second) return;
  pairs_.emplace_back(outer - outer.constant_term(), inner - outer.constant_term());
}

void ExtentTranslator::Learn(const Shape& outer, const Shape& inner) {
  for (size_t i = 0; i < outer.size() && outer.size() == inner.size(); ++i)
    Learn(outer[i], inner[i]);
}

std::optional<Shape> ExtentTranslator::Translate(const Shape& outer) const {
  const auto inner = ListOf(outer, [&](const Dim& extent) { return Translate(extent); });
  if (Contains(inner, std::optional<Dim>())) return std::nullopt;
  return ListOf(inner, [](const std::optional<Dim>& extent) { return *extent; });
}

std::optional<Dim> ExtentTranslator::Translate(const Dim& outer) const {
  int budget = 1024;  // Steps, since the search may go round in circles.
  return OfSum(outer, budget);
}

std::optional<Dim> ExtentTranslator::Find(const Dim& outer) const {
  if (outer.constant()) return outer;
  if (const auto found = known_.find(Cat(outer)); found != known_.end()) return found->second;
  for (const auto& [known, inner] : pairs_) {
    if (const auto rest = (outer - known).constant()) return inner + *rest;
  }
  return std::nullopt;
}

std::optional<Dim> ExtentTranslator::OfSum(const Dim& outer, int& budget) const {
  if (const std::optional<Dim> found = Find(outer)) return found;
  if (--budget < 0) return std::nullopt;

  // The first term is a product of known factors, ...
  const auto [coefficient, factors] = outer.terms()[0];
  const Dim term = ProductOf(factors);
  std::optional<Dim> product = Dim(coefficient);
  for (size_t i = 0; product && i < factors.size(); ++i) {
    const std::optional<Dim> factor = OfFactor(factors[i], budget);
    product = factor ? std::optional(*product * *factor) : std::nullopt;
  }
  if (const auto rest = product ? OfSum(outer - term * coefficient, budget) : std::nullopt)
    return *product + *rest;

  // ... or it goes with a multiple of a known extent.
  for (const auto& [known, inner] : pairs_) {
    const auto [scale, first] = known.terms()[0];
    const Dim times = Quotient(term, ProductOf(first));
    if (times * ProductOf(first) != term) continue;
    const std::optional<Dim> multiple = OfSum(times * coefficient, budget);
    const std::optional<Dim> rest =
        multiple ? OfSum(outer * scale - known * times * coefficient, budget) : std::nullopt;
    if (rest) return (*multiple * inner + *rest) * (scale < 0 ? -1 : 1) / std::abs(scale);
  }
  return std::nullopt;
}

std::optional<Dim> ExtentTranslator::OfFactor(Dim::Factor factor, int& budget) const {
  const Dim outer = ProductOf({factor});
  const auto division = AsDivision(outer);
  for (const auto& [known, inner] : pairs_) {
    if (known == outer) return inner;
  }
  // Divisions merge: `(h+3)/4` is half of `(h+1)/2 + 1`.
  for (const auto& [known, inner] : pairs_) {
    const auto first = division ? AsDivision(known) : std::nullopt;
    if (!first || division->second % first->second != 0) continue;
    const std::optional<int64_t> more = (division->first - first->first).constant();
    if (more && *more % first->second == 0)
      return (inner + *more / first->second) / (division->second / first->second);
  }
  if (factor.arguments.empty()) return std::nullopt;
  for (Dim& argument : factor.arguments) {
    const std::optional<Dim> inner = OfSum(argument, budget);
    if (!inner) return std::nullopt;
    argument = *inner;
  }
  return ProductOf({factor});
}

std::string FreshSymbol(std::string hint, std::set<std::string>& taken) {
  std::ranges::replace_if(hint, [](char c) { return !absl::ascii_isalnum(c); }, '_');
  if (!IsIdentifier(hint)) hint = Cat("_", hint);
  std::string name = hint;
  for (int number = 1; !taken.insert(name).second; ++number)
    name = Cat(hint, "_", number > 1 ? Cat(number) : "");
  return name;
}

}  // namespace detfuse
