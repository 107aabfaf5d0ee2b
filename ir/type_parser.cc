#include "ir/type_parser.h"

namespace detfuse {
namespace {

constexpr int kMaxDepth = 256;
constexpr int kMaxTerms = 1024;

StatusOr<Dim> ParseSum(Lexer& lexer, int depth);

// An argument that is a float is a number, or another such function.
StatusOr<Dim> ParseInFloats(Lexer& lexer, dim::Function function, int depth) {
  Shape arguments;
  while (arguments.size() < CountArguments(function)) {
    if (!arguments.empty()) RETURN_IF_ERROR(lexer.Expect(","));
    if (function <= dim::Function::kF32 || lexer.Peek('f')) {
      ASSIGN_OR_RETURN(arguments.emplace_back(), ParseSum(lexer, depth + 1));
    } else {
      ASSIGN_OR_RETURN(const float number, lexer.Float());
      arguments.emplace_back(dim::BitsOf(number));
    }
  }
  RETURN_IF_ERROR(lexer.Expect(")"));
  return InFloats(function, arguments);
}

StatusOr<Dim> ParseFactor(Lexer& lexer, int depth) {
  if (depth > kMaxDepth) return lexer.Expected("a simpler extent");
  if (lexer.PeekDigit()) return lexer.Integer();
  if (lexer.Accept("(")) {
    ASSIGN_OR_RETURN(Dim inner, ParseSum(lexer, depth + 1));
    RETURN_IF_ERROR(lexer.Expect(")"));
    return inner;
  }
  const size_t mark = lexer.Mark();
  const StatusOr<std::string> name = lexer.Identifier();
  if (!name.ok()) return lexer.Expected("an extent");
  if (!lexer.Accept("(")) return Dim::Symbol(*name);
  if (const auto function = FromName(kFloatFunctions, *name))
    return ParseInFloats(lexer, *function, depth);
  ASSIGN_OR_RETURN(const Dim a, ParseSum(lexer, depth + 1));
  RETURN_IF_ERROR(lexer.Expect(","));
  if (*name == "fmul" || *name == "fdiv") {
    ASSIGN_OR_RETURN(const float factor, lexer.Float());
    RETURN_IF_ERROR(lexer.Expect(")"));
    return Scale(a, factor, *name == "fdiv");
  }
  ASSIGN_OR_RETURN(const Dim b, ParseSum(lexer, depth + 1));
  RETURN_IF_ERROR(lexer.Expect(")"));
  if (*name == "min") return Min(a, b);
  if (*name == "max") return Max(a, b);
  if (*name == "broadcast") return Broadcast(a, b);
  return lexer.Fail(mark, "there is no function ", *name);
}

StatusOr<Dim> ParseProduct(Lexer& lexer, int depth) {
  ASSIGN_OR_RETURN(Dim product, ParseFactor(lexer, depth));
  for (;; ++depth) {
    if (lexer.Accept("*")) {
      ASSIGN_OR_RETURN(const Dim factor, ParseFactor(lexer, depth));
      if (product.Complexity() * factor.Complexity() > kMaxTerms) {
        return lexer.Expected("a simpler extent");
      }
      product = product * factor;
    } else if (lexer.Accept("/")) {
      const size_t mark = lexer.Mark();
      ASSIGN_OR_RETURN(const Dim divisor, ParseFactor(lexer, depth));
      if (divisor.constant().value_or(1) < 1)
        return lexer.Fail(mark, "a divisor must be a positive number");
      product = Quotient(product, divisor);
    } else {
      return product;
    }
  }
}

StatusOr<Dim> ParseSum(Lexer& lexer, int depth) {
  Dim sum;
  for (bool negative = lexer.Accept("-");;) {
    ASSIGN_OR_RETURN(const Dim term, ParseProduct(lexer, depth));
    sum = negative ? sum - term : sum + term;
    if (sum.Complexity() > kMaxTerms) return lexer.Expected("a simpler extent");
    negative = lexer.Accept("-");
    if (!negative && !lexer.Accept("+")) return sum;
  }
}

}  // namespace

StatusOr<Dim> ParseExtent(Lexer& lexer) { return ParseSum(lexer, 0); }

StatusOr<Type> ParseType(Lexer& lexer) {
  const auto accepts = [&](const auto& row) { return lexer.Accept(row.name); };
  const auto* dtype = std::ranges::find_if(kDTypes, accepts);
  if (dtype == std::end(kDTypes))
    return lexer.Expected(Cat("one of ", Join(NamesIn(kDTypes), ", ")));
  RETURN_IF_ERROR(lexer.Expect("["));
  ASSIGN_OR_RETURN(const Shape shape, lexer.Values("]", [&] { return ParseExtent(lexer); }));
  const auto* layout = std::ranges::find_if(kLayouts, accepts);
  return Type{dtype->value, shape,
              layout == std::end(kLayouts) ? Layout::kRowMajor : layout->value};
}

StatusOr<Type> ParseType(std::string_view text) {
  Lexer lexer(text);
  ASSIGN_OR_RETURN(Type type, ParseType(lexer));
  RETURN_IF_ERROR(lexer.ExpectEnd());
  return type;
}

}  // namespace detfuse
