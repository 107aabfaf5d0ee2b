#include "ir/lexer.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"

namespace detfuse {
namespace {

bool InWord(char c) { return absl::ascii_isalnum(c) || c == '_'; }
bool InName(char c) { return InWord(c) || c == '.'; }

std::string_view Prefix(std::string_view text, bool (*belongs)(char)) {
  return text.substr(0, std::ranges::find_if_not(text, belongs) - text.begin());
}

bool StartsCharacter(char c) { return (c & 0xc0) != 0x80; }

// The line, or the stretch of it around `column`, over a caret.
std::string Excerpt(std::string_view line, size_t column) {
  constexpr size_t kReach = 70;
  size_t begin = column - std::min(column, kReach), end = std::min(line.size(), column + kReach);
  while (begin < column && !StartsCharacter(line[begin])) ++begin;
  while (end > column && end < line.size() && !StartsCharacter(line[end])) --end;
  std::string shown(line.substr(begin, end - begin));
  std::ranges::replace_if(shown, absl::ascii_iscntrl, ' ');
  const size_t indent = std::ranges::count_if(line.substr(begin, column - begin), StartsCharacter);
  return Cat("\n  ", shown, "\n  ", std::string(indent, ' '), "^");
}

}  // namespace

bool IsIdentifier(std::string_view text) {
  return !text.empty() && !absl::ascii_isdigit(text[0]) && std::ranges::all_of(text, InWord);
}

std::string PrintName(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, InName) ? std::string(name) : Quoted(name);
}

Lexer::Lexer(std::string_view text, bool carets) : text_(text), carets_(carets) {
  if (text_.starts_with("\xEF\xBB\xBF")) text_.remove_prefix(3);
}

size_t Lexer::Mark() {
  while (true) {
    at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size());
    if (!text_.substr(at_).starts_with("//")) return at_;
    at_ = text_.find_first_of("\r\n", at_);
  }
}

bool Lexer::PeekDigit() { return !AtEnd() && absl::ascii_isdigit(Rest()[0]); }

bool Lexer::Accept(std::string_view token) {
  const bool found = InWord(token[0]) ? Prefix(Rest(), InWord) == token : Rest().starts_with(token);
  if (found) at_ += token.size();
  return found;
}

Status Lexer::Expect(std::string_view token) {
  return Accept(token) ? OkStatus() : Expected(Quoted(token));
}

StatusOr<std::string> Lexer::Identifier() {
  const std::string_view word = Prefix(Rest(), InWord);
  if (!IsIdentifier(word)) return Expected("a word");
  at_ += word.size();
  return std::string(word);
}

StatusOr<std::string> Lexer::String() {
  const std::string_view rest = Rest();
  size_t end = 1;
  while (end < rest.size() && rest[end] != '"' && rest[end] != '\n')
    end += rest[end] == '\\' ? 2 : 1;
  std::string text;
  if (!Peek('"') || end >= rest.size() || rest[end] != '"' ||
      !absl::CUnescape({rest.data() + 1, end - 1}, &text)) {
    return Expected("a quoted string");
  }
  at_ += end + 1;
  return text;
}

StatusOr<std::string> Lexer::Name(std::string_view sigil) {
  RETURN_IF_ERROR(Expect(sigil));
  if (Peek('"')) return String();
  const std::string_view name = Prefix(Rest(), InName);
  if (name.empty()) return Expected("a name");
  at_ += name.size();
  return std::string(name);
}

template <class T>
StatusOr<T> Lexer::Number(std::string_view what) {
  const std::string_view rest = Rest();
  T value{};
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
  if (error != std::errc()) return Expected(what);
  at_ += end - rest.data();
  return value;
}

StatusOr<int64_t> Lexer::Integer() { return Number<int64_t>("a 64-bit integer"); }
StatusOr<float> Lexer::Float() { return Number<float>("a number that fits fp32"); }

Status Lexer::At(size_t mark, const Status& status) const {
  if (status.ok()) return status;
  const std::string_view before = text_.substr(0, mark);
  const size_t start = before.rfind('\n') + 1;
  const std::string_view line = text_.substr(start, text_.find_first_of("\r\n", mark) - start);
  return {status.code(), Cat(std::ranges::count(before, '\n') + 1, ":",
                             std::ranges::count_if(before.substr(start), StartsCharacter) + 1, ": ",
                             status.message(), carets_ ? Excerpt(line, mark - start) : "")};
}

Status Lexer::Expected(std::string_view what) {
  const std::string_view next =
      Rest().substr(0, std::min<size_t>(Rest().find_first_of(" \r\n"), 20));
  return Fail(at_, "expected ", what, " but found ", AtEnd() ? "the end" : Quoted(next));
}

}  // namespace detfuse
