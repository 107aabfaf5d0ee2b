// The tokens of `.dfir` text.
#pragma once

#include <string>
#include <string_view>

#include "base/status.h"

namespace detfuse {

/// Whether `text` is a letter or `_` followed by letters, digits and `_`.
bool IsIdentifier(std::string_view text);

/// `name` as it follows a `%` or `@`: bare if it holds only letters, digits, `_` and `.`.
std::string PrintName(std::string_view name);

/// A cursor that skips white space and `//` comments before each token.
class Lexer {
 public:
  /// With `carets`, an error also shows its line.
  explicit Lexer(std::string_view text, bool carets = false);

  bool AtEnd() { return Rest().empty(); }
  Status ExpectEnd() { return AtEnd() ? OkStatus() : Expected("the end"); }
  bool Peek(char c) { return Rest().starts_with(c); }
  /// Consumes `token` if it is next. A word must match whole.
  bool Accept(std::string_view token);
  Status Expect(std::string_view token);

  StatusOr<std::string> Identifier();
  StatusOr<std::string> String();
  /// The inverse of `PrintName`, after `sigil`.
  StatusOr<std::string> Name(std::string_view sigil);
  bool PeekDigit();
  StatusOr<int64_t> Integer();
  /// Also `inf`, `-inf` and `nan`.
  StatusOr<float> Float();

  /// Reads `item`s separated by commas, and then `close`.
  template <class Item>
  Status List(std::string_view close, const Item& item) {
    if (Accept(close)) return {};
    do {
      RETURN_IF_ERROR(item());
    } while (Accept(","));
    return Expect(close);
  }

  /// The same, for an `item` that gives a value.
  template <class Item, class T = typename std::invoke_result_t<Item>::value_type>
  StatusOr<std::vector<T>> Values(std::string_view close, const Item& item) {
    std::vector<T> values;
    RETURN_IF_ERROR(List(close, [&]() -> Status {
      ASSIGN_OR_RETURN(values.emplace_back(), item());
      return {};
    }));
    return values;
  }

  /// The offset of the next token.
  size_t Mark();
  /// `status` with `line:column: ` before its message.
  Status At(size_t mark, const Status& status) const;
  template <class T>
  StatusOr<T> At(size_t mark, StatusOr<T> result) const {
    return result.ok() ? std::move(result) : At(mark, result.status());
  }
  Status Fail(size_t mark, const auto&... parts) const {
    return At(mark, InvalidArgumentError(parts...));
  }
  /// "expected `what`", at the next token.
  Status Expected(std::string_view what);

 private:
  std::string_view Rest() { return text_.substr(Mark()); }
  template <class T>
  StatusOr<T> Number(std::string_view what);

  std::string_view text_;
  bool carets_;
  size_t at_ = 0;
};

}  // namespace detfuse
