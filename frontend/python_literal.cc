#include "frontend/python_literal.h"

#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"

namespace detfuse {
namespace {

using Literal = PythonLiteral;

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  StatusOr<Literal> Run() && {
    ASSIGN_OR_RETURN(Literal literal, Value(0));
    if (SkipBlanks(); !rest_.empty()) return Expected("the end");
    return literal;
  }

 private:
  Status Expected(std::string_view what) const {
    return InvalidArgumentError("expected ", what, " but found ",
                                rest_.empty() ? "the end" : Quoted(rest_.substr(0, 20)));
  }

  std::string_view Take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void SkipBlanks() {
    constexpr char kBlanks[] = " \t\f\r\n\\";
    for (Take(rest_.find_first_not_of(kBlanks)); rest_.starts_with('#');
         Take(rest_.find_first_not_of(kBlanks)))
      Take(rest_.find_first_of("\r\n"));
  }

  bool Accept(std::string_view word) {
    SkipBlanks();
    return rest_.starts_with(word) && !Take(word.size()).empty();
  }

  bool AtString() {
    SkipBlanks();
    const size_t quote = rest_.substr(0, 2).find_first_of("'\"");
    return quote == 0 || (quote == 1 && rest_.substr(0, 1).find_first_of("uUrR") == 0);
  }

  // Strings that follow each other are one.
  StatusOr<Literal> String() {
    Literal literal{Literal::kString};
    while (AtString()) {
      const bool raw = absl::ascii_tolower(rest_[0]) == 'r';
      Take(rest_.find_first_of("'\""));
      const std::string_view quote = Take(rest_.starts_with(std::string(3, rest_[0])) ? 3 : 1);
      std::string body;
      while (!rest_.starts_with(quote)) {
        if (rest_.empty()) return Expected("a closing quote");
        const std::string_view piece = Take(rest_[0] == '\\' ? 2 : 1);
        if (piece != "\\\n") body += piece;
      }
      Take(quote.size());
      std::string plain;
      literal.text += !raw && absl::CUnescape(body, &plain) ? plain : body;
    }
    return literal;
  }

  StatusOr<Literal> Integer() {
    const bool negative = Accept("-");
    if (!negative) Accept("+");
    SkipBlanks();
    std::string digits;
    size_t length = 0;
    for (; length < rest_.size() && rest_[length] != 'L'; ++length) {
      if (rest_[length] != '_' && !absl::ascii_isalnum(rest_[length])) break;
      if (rest_[length] != '_') digits += absl::ascii_tolower(rest_[length]);
    }
    const int base = digits.starts_with("0x")   ? 16
                     : digits.starts_with("0o") ? 8
                     : digits.starts_with("0b") ? 2
                                                : 10;
    int64_t number = 0;
    const char* const end = digits.data() + digits.size();
    const auto parsed = std::from_chars(digits.data() + (base == 10 ? 0 : 2), end, number, base);
    if (parsed.ec != std::errc() || parsed.ptr != end) return Expected("a value");
    Take(length);
    Accept("L");
    return Literal{Literal::kInteger, "", negative ? -number : number};
  }

  StatusOr<Literal> Items(Literal::Kind kind, std::string_view close, int depth) {
    Literal literal{kind};
    bool comma = true;
    for (; !Accept(close); comma = Accept(",")) {
      if (!comma) return Expected(Cat("a comma or ", close));
      ASSIGN_OR_RETURN(literal.items.emplace_back(), Value(depth + 1));
      if (kind != Literal::kDict) continue;
      if (!Accept(":")) return Expected("a colon");
      ASSIGN_OR_RETURN(literal.items.emplace_back(), Value(depth + 1));
    }
    if (kind == Literal::kTuple && literal.items.size() == 1 && !comma)
      return std::move(literal.items[0]);
    return literal;
  }

  StatusOr<Literal> Value(int depth) {
    constexpr int kDeepest = 200;  // As in Python.
    if (depth > kDeepest) return InvalidArgumentError("it is nested too deeply");
    if (Accept("{")) return Items(Literal::kDict, "}", depth);
    if (Accept("[")) return Items(Literal::kList, "]", depth);
    if (Accept("(")) return Items(Literal::kTuple, ")", depth);
    if (Accept("True")) return Literal{Literal::kBool, "", 1};
    if (Accept("False")) return Literal{Literal::kBool, "", 0};
    return AtString() ? String() : Integer();
  }

  std::string_view rest_;
};

}  // namespace

StatusOr<PythonLiteral> ParsePythonLiteral(std::string_view text) { return Parser(text).Run(); }

}  // namespace detfuse
