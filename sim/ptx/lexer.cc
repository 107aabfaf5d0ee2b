#include "sim/ptx/lexer.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <map>

namespace sim {
namespace {

bool IsDigit(char c) { return c >= '0' && c <= '9'; }

bool IsWordPart(char c) {
  return IsDigit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$';
}

size_t WordLength(std::string_view text) {
  const bool decimal = IsDigit(text[0]) && (text.size() < 2 || IsDigit(text[1]) || text[1] == '.' ||
                                            text[1] == 'e' || text[1] == 'E');
  size_t end = 1;
  while (end < text.size()) {
    const char c = text[end];
    const bool exponent_sign = decimal && (c == '-' || c == '+') && (text[end - 1] | 32) == 'e';
    if (text.substr(end, 2) == "::") {
      end += 2;
    } else if (IsWordPart(c) || (c == '.' && text[0] != '.') || exponent_sign) {
      ++end;
    } else {
      break;
    }
  }
  return end;
}

template <class T, class... Base>
bool ParseAll(std::string_view text, T& value, Base... base) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return error == std::errc() && end == text.end();
}

std::optional<Literal> ParseLiteral(std::string_view text) {
  Literal literal;
  if (text.ends_with('U')) text.remove_suffix(1);
  const char prefix = text.size() > 2 && text[0] == '0' ? text[1] | 32 : 0;
  if (prefix == 'x' || prefix == 'b' || prefix == 'f' || prefix == 'd') {
    literal.written = prefix == 'f' ? kF32 : prefix == 'd' ? kF64 : kB64;
    if (ParseAll(text.substr(2), literal.bits, prefix == 'b' ? 2 : 16)) return literal;
  } else if (ParseAll(text, literal.bits, text.starts_with('0') ? 8 : 10)) {
    return literal;
  } else if (double value = 0; text.find_first_of(".eE") != text.npos && ParseAll(text, value)) {
    return Literal{std::bit_cast<uint64_t>(value), kF64};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Type> Type::Named(std::string_view name) {
  static const std::map<std::string_view, Type> types = {{"b8", {kBits, 8}},
                                                         {"b16", {kBits, 16}},
                                                         {"b32", kB32},
                                                         {"b64", kB64},
                                                         {"u8", {kUnsigned, 8}},
                                                         {"u16", {kUnsigned, 16}},
                                                         {"u32", {kUnsigned, 32}},
                                                         {"u64", {kUnsigned, 64}},
                                                         {"s8", {kSigned, 8}},
                                                         {"s16", {kSigned, 16}},
                                                         {"s32", {kSigned, 32}},
                                                         {"s64", {kSigned, 64}},
                                                         {"f16", kF16},
                                                         {"f32", kF32},
                                                         {"f64", kF64},
                                                         {"bf16", {kBFloat, 16}},
                                                         {"tf32", {kTf32, 32}},
                                                         {"pred", kPred},
                                                         {"f16x2", {kFloat, 16, true}},
                                                         {"bf16x2", {kBFloat, 16, true}}};
  const auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

uint64_t Literal::As(Type type) const {
  if (type == kPred) return bits != 0 ? ~0U : 0U;
  if (type == written || (type != kF32 && type != kF64)) return bits;
  const double value = written == kF32   ? std::bit_cast<float>(uint32_t(bits))
                       : written == kF64 ? std::bit_cast<double>(bits)
                                         : double(int64_t(bits));
  return type == kF32 ? std::bit_cast<uint32_t>(float(value)) : std::bit_cast<uint64_t>(value);
}

std::vector<Token> Tokenize(std::string_view text) {
  std::vector<Token> tokens;
  int line = 1;
  const auto through = [&](std::string_view end, size_t from) {
    const size_t found = text.find(end, from);
    return found == text.npos ? text.size() : found + end.size();
  };
  while (!text.empty()) {
    const char c = text[0];
    size_t length = 1;
    if (text.starts_with("//")) {
      length = through("\n", 2);
    } else if (text.starts_with("/*")) {
      length = through("*/", 2);
    } else if (c != ' ' && (c < '\t' || c > '\r')) {
      if (c == '"') length = through("\"", 1);
      if (IsWordPart(c) || c == '.' || c == '%') length = WordLength(text);
      tokens.push_back({text.substr(0, length), line});
    }
    line += std::ranges::count(text.substr(0, length), '\n');
    text.remove_prefix(length);
  }
  tokens.push_back({"", line});
  return tokens;
}

std::string_view Cursor::Next() {
  if (done()) Refuse("the text ends too soon");
  return (at_++)->text;
}

bool Cursor::Accept(std::string_view text) {
  if (Peek() != text) return false;
  Next();
  return true;
}

void Cursor::Expect(std::string_view text) {
  if (!Accept(text)) Refuse("expected '", text, "', found '", Peek(), "'");
}

void Cursor::SkipLine() {
  for (const int first = line(); !done() && line() == first;) Next();
}

void Cursor::SkipPast(std::string_view text) {
  while (!Accept(text)) Next();
}

void Cursor::SkipBraces() {
  Expect("{");
  for (int depth = 1; depth > 0;) {
    const std::string_view text = Next();
    depth += (text == "{") - (text == "}");
  }
}

bool Cursor::AtLiteral() const { return !done() && (IsDigit(Peek()[0]) || Peek() == "-"); }

Literal Cursor::ReadLiteral() {
  const bool negative = Accept("-");
  std::optional<Literal> literal = ParseLiteral(Peek());
  if (!literal) Refuse("expected a number, found '", Peek(), "'");
  Next();
  if (negative) {
    const uint64_t sign = uint64_t{1} << (literal->written.bits - 1);
    literal->bits = literal->written.integer() ? -literal->bits : literal->bits ^ sign;
  }
  return *literal;
}

uint64_t Cursor::ReadInteger() {
  const Literal literal = ReadLiteral();
  if (!literal.written.integer()) Refuse("expected an integer");
  return literal.bits;
}

Declaration Cursor::ReadDeclaration() {
  constexpr uint64_t kLargest = uint64_t{1} << 31;
  Declaration declared;
  uint64_t elements = 1;
  bool pointee = false;  // After .ptr, the alignment is that of what is pointed to.
  while (Peek().starts_with('.')) {
    const std::string_view word = Next().substr(1);
    if (const std::optional<Type> type = Type::Named(word)) {
      declared.type = *type;
      declared.bytes = type->total_bits() / 8;
    } else if (word == "align") {
      const uint64_t alignment = ReadInteger();
      if (!std::has_single_bit(alignment) || alignment > 65536) Refuse("bad alignment");
      if (!pointee) declared.alignment = alignment;
    } else if (word == "v2" || word == "v4") {
      elements = word[1] - '0';
    } else if (word == "ptr") {
      pointee = true;
    } else if (!pointee) {
      Refuse("unsupported attribute .", word);
    }
  }
  if (declared.bytes == 0) Refuse("a variable needs a type");
  declared.bytes *= elements;
  declared.alignment = std::max(declared.alignment, declared.bytes);
  declared.name = Next();
  while (Accept("[")) {
    const uint64_t length = Peek() == "]" ? 0 : ReadInteger();
    declared.bytes *= std::min(length, kLargest);
    if (declared.bytes >= kLargest) Refuse(declared.name, " is too large");
    Expect("]");
  }
  return declared;
}

}  // namespace sim
