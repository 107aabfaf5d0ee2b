// Splits PTX into tokens, and reads the literals and declarations that modules and bodies share.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "sim/error.h"

namespace sim {

struct Type {
  enum Kind : uint8_t { kBits, kUnsigned, kSigned, kFloat, kBFloat, kTf32, kPredicate };

  /// From a name such as "f16x2", without its dot.
  static std::optional<Type> Named(std::string_view name);

  bool integer() const { return kind <= kSigned; }
  bool half() const { return !integer() && bits == 16; }
  int total_bits() const { return pair ? 2 * bits : bits; }
  bool operator==(const Type&) const = default;

  Kind kind = kBits;
  int bits = 32;  // Of one element.
  bool pair = false;
};

inline constexpr Type kB32{Type::kBits, 32}, kB64{Type::kBits, 64}, kF16{Type::kFloat, 16},
    kF32{Type::kFloat, 32}, kF64{Type::kFloat, 64}, kPred{Type::kPredicate, 1};

struct Literal {
  /// Its bits as an operand of `type`.
  uint64_t As(Type type) const;

  uint64_t bits = 0;
  Type written = kB64;
};

/// What follows a state space: `.align 16 .b8 name[4][8]`.
struct Declaration {
  std::string_view name;
  Type type;
  uint64_t alignment = 1;
  uint64_t bytes = 0;  // 0 for an array of no stated length.
};

struct Token {
  std::string_view text;
  int line = 0;
};

/// The last token is empty. Directives (".reg") are one token each, and an opcode is one token
/// with all its modifiers.
std::vector<Token> Tokenize(std::string_view text);

class Cursor {
 public:
  explicit Cursor(const std::vector<Token>& tokens) : at_(tokens.data()) {}

  bool done() const { return at_->text.empty(); }
  int line() const { return at_->line; }
  std::string_view Peek() const { return at_->text; }
  std::string_view Next();
  bool Accept(std::string_view text);
  void Expect(std::string_view text);
  void SkipLine();
  void SkipPast(std::string_view text);
  void SkipBraces();

  bool AtLiteral() const;
  Literal ReadLiteral();
  uint64_t ReadInteger();
  Declaration ReadDeclaration();

  template <class... Parts>
  [[noreturn]] void Refuse(const Parts&... parts) const {
    Fail(kInvalidPtx, "PTX line ", line(), ": ", parts...);
  }

 private:
  const Token* at_;
};

}  // namespace sim
