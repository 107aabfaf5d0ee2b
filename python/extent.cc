#include "extent.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <detfuse/detfuse.hpp>

#include "ir/type_parser.h"

namespace nb = nanobind;

namespace detfuse::python {
namespace {

void Require(bool condition, const char* reason) {
  if (!condition) throw Error(DETFUSE_INVALID, reason);
}

template <auto kApply, bool kReflected = false>
nb::object Binary(nb::handle a, nb::handle b) {
  return FromDim(kReflected ? kApply(ToDim(b), ToDim(a)) : kApply(ToDim(a), ToDim(b)));
}

constexpr auto kMultiply = [](const Dim& a, const Dim& b) {
  constexpr int64_t kMaxTerms = 1024;
  Require(a.Complexity() * b.Complexity() <= kMaxTerms, "a size is too complex");
  return a * b;
};

constexpr auto kDivide = [](const Dim& a, const Dim& b) {
  Require(b.constant().value_or(1) > 0, "a divisor must be a positive number");
  return Quotient(a, b);
};

std::set<std::string> Symbols(const Dim& dim) { return SymbolsOf({dim}); }

nb::object Substitute(const Dim& dim, const nb::dict& values) {
  std::unordered_map<std::string, Dim> known;
  for (const std::string& name : Symbols(dim)) known[name] = ToDim(values[name.c_str()]);
  return FromDim(dim.Substitute(known));
}

int64_t ValueAt(const Dim& dim, const nb::dict& values) {
  Bindings known;
  for (const std::string& name : Symbols(dim))
    known[name] = nb::cast<int64_t>(values[name.c_str()]);
  return dim.Evaluate(known);
}

bool DividesBySymbol(const Dim& dim) {
  for (const auto& [coefficient, factors] : dim.terms()) {
    for (const Dim::Factor& factor : factors) {
      const std::vector<Dim>& of = factor.arguments;
      if (of.empty()) continue;
      if (!of[1].constant() && Dim::FromTerms(0, {{1, {factor}}}) == Quotient(of[0], of[1]))
        return true;
      if (std::ranges::any_of(of, DividesBySymbol)) return true;
    }
  }
  return false;
}

nb::tuple ReadType(std::string_view text) {
  const StatusOr<Type> type = ParseType(text);
  Require(type.ok(), std::string(type.status().message()).c_str());
  return nb::make_tuple(Cat(type->dtype), ListOf(type->shape, FromDim),
                        type->layout == Layout::kChannelsLast);
}

}  // namespace

Dim ToDim(nb::handle object) {
  if (nb::isinstance<Dim>(object)) return nb::cast<const Dim&>(object);
  int64_t number = 0;
  Require(nb::try_cast(object, number, false), "a size is not a whole number");
  return number;
}

nb::object FromDim(const Dim& dim) {
  const std::optional<int64_t> number = dim.constant();
  return number ? nb::cast(*number) : nb::cast(dim);
}

void DefineExtent(nb::module_& module) {
  nb::class_<Dim>(module, "Extent")
      .def("__init__",
           [](Dim* self, const std::string& name) { new (self) Dim(Dim::Symbol(name)); })
      .def("__add__", Binary<std::plus{}>)
      .def("__radd__", Binary<std::plus{}, true>)
      .def("__sub__", Binary<std::minus{}>)
      .def("__rsub__", Binary<std::minus{}, true>)
      .def("__mul__", Binary<kMultiply>)
      .def("__rmul__", Binary<kMultiply, true>)
      .def("__floordiv__", Binary<kDivide>)
      .def("__rfloordiv__", Binary<kDivide, true>)
      .def("__eq__", std::equal_to<Dim>(), nb::is_operator())
      .def("__hash__", [](const Dim& dim) { return std::hash<std::string>()(ToString(dim)); })
      .def("__bool__", [](const Dim&) { Require(false, "an argument depends on a size"); })
      .def("__repr__", [](const Dim& dim) { return ToString(dim); })
      .def_prop_ro("name", &Dim::symbol)
      .def_prop_ro("symbols", Symbols)
      .def_prop_ro("divides_by_symbol", DividesBySymbol)
      .def("substitute", Substitute)
      .def("evaluate", ValueAt);
  module.def("lesser", Binary<[](const Dim& a, const Dim& b) { return Min(a, b); }>);
  module.def("greater", Binary<[](const Dim& a, const Dim& b) { return Max(a, b); }>);
  module.def("parse_type", ReadType);
}

}  // namespace detfuse::python
