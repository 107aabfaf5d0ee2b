// Integer arithmetic.
#include <algorithm>
#include <limits>

#include "sim/isa/lanewise.h"

namespace sim {
namespace {

/// The integer that is twice as wide as `T`.
template <class T, bool kSigned = std::is_signed_v<T>>
using Twice = std::conditional_t<
    sizeof(T) == 2, std::conditional_t<kSigned, int32_t, uint32_t>,
    std::conditional_t<sizeof(T) == 4, std::conditional_t<kSigned, int64_t, uint64_t>,
                       std::conditional_t<kSigned, __int128_t, __uint128_t>>>;

template <class T>
T HighProduct(T a, T b) {
  return Twice<T>(a) * b >> 8 * sizeof(T);
}

/// `d = a + b` or `a - b`, through the carry flag as the opcode says. A subtraction adds `~b + 1`,
/// so the flag is set when there is no borrow. The ISA says "borrow", but NVRTC's own 128-bit
/// division follows sub.cc with addc and relies on this.
Action WithCarry(Statement& s, Type type, Reg a, Reg b, bool subtract) {
  const Reg d = s.Destination(s[0], type), sum = s.Temporary(type.bits);
  const Reg carry = s.name().ends_with('c') ? s.carry() : s.Constant(subtract);
  const bool sets_carry = s.Take("cc");
  return WithBits(s, type, [&]<class T>(T) {
    const auto exact = [subtract](T x, T y, uint32_t c) {
      return Twice<T>(x) + T(subtract ? ~y : y) + (c & 1);
    };
    const auto low = [=](T x, T y, uint32_t c) -> T { return exact(x, y, c); };
    const auto high = [=](T x, T y, uint32_t c) -> uint32_t {
      return exact(x, y, c) >> 8 * sizeof(T);
    };
    if (!sets_carry) return Lanewise(d, {a, b, carry}, low);
    return Then(Then(Lanewise(sum, {a, b, carry}, low), Lanewise(s.carry(), {a, b, carry}, high)),
                Move(d, sum));
  });
}

Action AddOrSubtract(Statement& s) {
  const Type type = s.TakeType();
  const bool subtract = s.name().starts_with("sub");
  if (s.name().ends_with('c') || s.Has("cc")) {
    return WithCarry(s, type, s.Source(s[1], type), s.Source(s[2], type), subtract);
  }
  if (type == Type{Type::kSigned, 32} && s.Take("sat")) {
    return Lanewise(s, [subtract](int32_t a, int32_t b) -> int32_t {
      return std::clamp<int64_t>(subtract ? int64_t{a} - b : int64_t{a} + b, INT32_MIN, INT32_MAX);
    });
  }
  return WithBits(s, type, [&]<class T>(T) {
    if (subtract) return Lanewise(s, [](T a, T b) -> T { return a - b; });
    return Lanewise(s, [](T a, T b) -> T { return a + b; });
  });
}

/// mul, mad and madc. A mul is a mad that adds zero.
Action Multiply(Statement& s) {
  enum { kLow, kHigh, kWide };
  const Type type = s.TakeType();
  const int part = s.TakeOne({"lo", "hi", "wide"});
  const Type result{type.kind, part == kWide ? 2 * type.bits : type.bits};
  const bool carries = s.name() == "madc" || s.Has("cc");
  const Reg a = s.Source(s[1], type), b = s.Source(s[2], type);
  const Reg addend = s.name() == "mul" ? s.Constant(0) : s.Source(s[3], result);
  const Reg d = carries ? s.Temporary(result.bits) : s.Destination(s[0], result);
  const std::array from = {a, b, carries ? s.Constant(0) : addend};

  Action action;
  if (part == kLow) {
    action = WithBits(s, type, [&]<class T>(T) {
      return Lanewise(d, from, [](T x, T y, T z) -> T { return x * y + z; });
    });
  } else {
    action = WithInteger(s, type, [&]<class T>(T) -> Action {
      using W = Twice<T>;
      if (part == kHigh) {
        return Lanewise(d, from, [](T x, T y, T z) -> T { return HighProduct(x, y) + z; });
      }
      if constexpr (sizeof(T) < 8) {
        return Lanewise(d, from, [](T x, T y, W z) -> W { return W(x) * y + z; });
      }
      s.Refuse("unsupported type");
    });
  }
  return carries ? Then(action, WithCarry(s, result, d, addend, false)) : action;
}

Action Multiply24(Statement& s) {
  const bool is_signed = s.TakeOne({"u32", "s32"}) == 1;
  const int shift = s.TakeOne({"lo", "hi"}) * 16;
  const Reg addend = s.name() == "mul24" ? s.Constant(0) : s.Source(s[3], kB32);
  return Lanewise(s.Destination(s[0], kB32), {s.Source(s[1], kB32), s.Source(s[2], kB32), addend},
                  [=](int32_t a, int32_t b, uint32_t c) -> uint32_t {
                    const auto low = [&](int32_t x) -> int64_t {
                      return is_signed ? x << 8 >> 8 : x & 0xffffff;
                    };
                    return (low(a) * low(b) >> shift) + c;
                  });
}

/// PTX leaves division by zero unspecified, and it does not trap. Here it gives all ones.
Action Divide(Statement& s) {
  const bool remainder = s.name() == "rem";
  return WithInteger(s, s.TakeType(), [&]<class T>(T) {
    return Lanewise(s, [remainder](T a, T b) -> T {
      if (b == 0) return T(-1);
      if (std::is_signed_v<T> && b == T(-1)) return remainder ? 0 : -a;
      return remainder ? a % b : a / b;
    });
  });
}

Action MinOrMax(Statement& s) {
  return WithInteger(s, s.TakeType(), [&]<class T>(T) {
    if (s.name() == "min") return Lanewise(s, [](T a, T b) -> T { return a < b ? a : b; });
    return Lanewise(s, [](T a, T b) -> T { return a > b ? a : b; });
  });
}

Action NegateOrAbs(Statement& s) {
  const bool always = s.name() == "neg";
  return WithBits(s, s.TakeType(), [&]<class U>(U) {
    using T = std::make_signed_t<U>;
    return Lanewise(s, [always](T a) -> T { return always || a < 0 ? -a : a; });
  });
}

Action SumOfAbsoluteDifference(Statement& s) {
  return WithInteger(s, s.TakeType(), [&]<class T>(T) {
    return Lanewise(s, [](T a, T b, T c) -> T { return c + (a < b ? b - a : a - b); });
  });
}

/// dp4a and dp2a: the bytes of `b` times the bytes or halves of `a`.
Action DotProduct(Statement& s) {
  const bool a_signed = s.TakeType().kind == Type::kSigned;
  const bool b_signed = s.TakeType().kind == Type::kSigned;
  const int terms = s.name() == "dp4a" ? 4 : 2;
  const int first = terms == 2 ? 2 * s.TakeOne({"lo", "hi"}) : 0;
  return Lanewise(s, [=](uint32_t a, uint32_t b, int32_t sum) {
    const auto field = [](uint32_t word, int index, int bits, bool is_signed) -> int32_t {
      word <<= 32 - bits * (index + 1);
      return is_signed ? int32_t(word) >> (32 - bits) : int32_t(word >> (32 - bits));
    };
    for (int i = 0; i < terms; ++i) {
      sum += field(a, i, 32 / terms, a_signed) * field(b, first + i, 8, b_signed);
    }
    return sum;
  });
}

}  // namespace

Decoders IntegerInstructions() {
  return {{"add", AddOrSubtract}, {"addc", AddOrSubtract},
          {"sub", AddOrSubtract}, {"subc", AddOrSubtract},
          {"mul", Multiply},      {"mad", Multiply},
          {"madc", Multiply},     {"mul24", Multiply24},
          {"mad24", Multiply24},  {"div", Divide},
          {"rem", Divide},        {"min", MinOrMax},
          {"max", MinOrMax},      {"neg", NegateOrAbs},
          {"abs", NegateOrAbs},   {"sad", SumOfAbsoluteDifference},
          {"dp4a", DotProduct},   {"dp2a", DotProduct}};
}

}  // namespace sim
