// Comparison and selection.
#include "sim/isa/float_formats.h"

namespace sim {
namespace {

// A comparison is the set of relations for which it holds.
enum Relation : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

uint32_t TakeComparison(Statement& s) {
  const int as_unsigned = s.TakeAny({"lo", "ls", "hi", "hs"});
  if (as_unsigned >= 0) return std::array<uint32_t, 4>{1, 3, 4, 6}[as_unsigned];
  return 1 + s.TakeOne({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu",
                        "gtu", "neu", "geu"});
}

template <class T>
uint32_t Holds(uint32_t comparison, T a, T b) {
  const uint32_t relation = a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
  return (relation & comparison) != 0 ? ~0U : 0U;
}

/// Compares operands 1 and 2 into the predicate `p`; `shift` picks a half of a pair.
Action Compare(Statement& s, Type type, uint32_t comparison, bool ftz, int shift, Reg p) {
  const std::array from = {s.Source(s[1], type), s.Source(s[2], type)};
  if (type.half()) {
    return Lanewise(p, from, [=](uint32_t a, uint32_t b) {
      return Holds(comparison, FromHalfType(type, a >> shift, ftz),
                   FromHalfType(type, b >> shift, ftz));
    });
  }
  if (type == kF32) {
    return Lanewise(p, from, [comparison, flush = Flush(ftz)](float a, float b) {
      return Holds(comparison, flush(a), flush(b));
    });
  }
  const auto plain = [&]<class T>(T) {
    return Lanewise(p, from, [comparison](T a, T b) { return Holds(comparison, a, b); });
  };
  return type == kF64 ? plain(double{}) : WithInteger(s, type, plain);
}

/// The two results of setp: a comparison and its complement, or one for each half of a pair.
/// Each is then combined with operand 3, if there is a boolean operator.
Action CompareBoth(Statement& s, Type type, Reg p, std::optional<Reg> q) {
  const uint32_t comparison = TakeComparison(s);
  const bool ftz = s.Take("ftz");
  const int combine = s.TakeAny({"and", "or", "xor"});
  const Reg other = combine >= 0 ? s.Temporary(1) : Reg{};
  const auto one = [&](Reg to, uint32_t wanted, int shift) {
    Action compare = Compare(s, type, wanted, ftz, shift, to);
    if (combine < 0) return compare;
    return Then(compare, Lanewise(to, {to, other}, [combine](uint32_t a, uint32_t b) {
                  return combine == 0 ? a & b : combine == 1 ? a | b : a ^ b;
                }));
  };
  Action action = one(p, comparison, 0);
  if (q) action = Then(action, type.pair ? one(*q, comparison, 16) : one(*q, ~comparison, 0));
  return combine < 0 ? action : Then(Move(other, s.Source(s[3], kPred)), action);
}

Action SetPredicate(Statement& s) {
  const auto [p, q] = s.Either(0);
  std::optional<Reg> second;
  if (q.kind != Operand::kSink) second = s.Destination(q, kPred);
  return CompareBoth(s, s.TakeType(), s.Destination(p, kPred), second);
}

/// Gives 1.0 in a float type and all ones in an integer type.
Action Set(Statement& s) {
  const Type result = s.TakeType(), type = s.TakeType();
  if (result.total_bits() > 32) s.Refuse("unsupported type");
  const uint32_t yes = result.integer() ? (type.pair ? 0xffff : ~0U)
                       : result.half()  ? FloatFormat::Of(result).Encode(1)
                                        : std::bit_cast<uint32_t>(1.0F);
  const uint32_t upper = type.pair ? yes << 16 : 0;
  const Reg p = s.Temporary(1), q = s.Temporary(1);
  return Then(CompareBoth(s, type, p, q),
              Lanewise(s.Destination(s[0], result), {p, q},
                       [=](uint32_t a, uint32_t b) { return (a & yes) | (b & upper); }));
}

Action SelectBy(Statement& s, Type type, Reg p) {
  const Reg d = s.Destination(s[0], type), a = s.Source(s[1], type), b = s.Source(s[2], type);
  const auto pick = [](uint32_t x, uint32_t y, uint32_t holds) {
    return (x & holds) | (y & ~holds);
  };
  const Action low = Lanewise(d, {a, b, p}, pick);
  return d.bits == 64 ? Then(low, Lanewise(d.high(), {a.high(), b.high(), p}, pick)) : low;
}

Action SelectByPredicate(Statement& s) { return SelectBy(s, s.TakeType(), s.Source(s[3], kPred)); }

Action SelectBySign(Statement& s) {
  const Type type = s.TakeType();
  const Reg p = s.Temporary(1);
  const Flush flush(s.Take("ftz"));
  const Action test =
      s.TakeOne({"s32", "f32"}) == 0
          ? Lanewise(p, {s.Source(s[3], kB32)}, [](int32_t c) { return c >= 0; })
          : Lanewise(p, {s.Source(s[3], kF32)}, [flush](float c) { return flush(c) >= 0; });
  return Then(test, SelectBy(s, type, p));
}

Action TestProperty(Statement& s) {
  const int property =
      s.TakeOne({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  const auto test = [&]<class T>(T) {
    return Lanewise(s, [property](T a) {
      const bool normal = std::isnormal(a) || a == 0;  // PTX counts zero as normal.
      return std::array{std::isfinite(a), std::isinf(a), !std::isnan(a),
                        std::isnan(a),    normal,        std::isfinite(a) && !normal}[property];
    });
  };
  return s.TakeOne({"f32", "f64"}) == 0 ? test(float{}) : test(double{});
}

}  // namespace

Decoders CompareInstructions() {
  return {{"setp", SetPredicate},
          {"set", Set},
          {"selp", SelectByPredicate},
          {"slct", SelectBySign},
          {"testp", TestProperty}};
}

}  // namespace sim
