// cvt. The general path widens the source to 64 bits, which is exact, and narrows that.
#include <limits>

#include "sim/isa/float_formats.h"

namespace sim {
namespace {

template <class F>
Action WithSourceInteger(Statement& s, Type type, F make) {
  if (type.bits != 8) return WithInteger(s, type, make);
  return type.kind == Type::kSigned ? make(int8_t{}) : make(uint8_t{});
}

struct Range {
  explicit Range(Type type)
      : max(~uint64_t{0} >> (64 - type.bits + (type.kind == Type::kSigned))),
        min(type.kind == Type::kSigned ? ~max : 0) {}
  uint64_t max;
  int64_t min;
};

Action IntegerToInteger(Statement& s, Type to, Type from, Reg d, Reg a) {
  const bool sat = s.Take("sat");
  const Range range(to);
  return WithSourceInteger(s, from, [&]<class T>(T) {
    if (sat) {
      const Reg wide = s.Temporary(64);
      return Then(Lanewise(wide, {a},
                           [range](T x) -> uint64_t {
                             if (std::cmp_less(x, range.min)) return range.min;
                             return std::cmp_greater(x, range.max) ? range.max : uint64_t(x);
                           }),
                  Move(d, wide));
    }
    if (to.bits == 64) return Lanewise(d, {a}, [](T x) { return uint64_t(x); });
    const uint32_t kept = ~0U >> (32 - to.bits), sign = -range.min;
    return Extended(
        Lanewise(d, {a}, [=](T x) -> uint32_t { return ((uint32_t(x) & kept) ^ sign) - sign; }), d,
        to);
  });
}

/// Saturates. NaN gives 0, or the top bit alone if either type has 64 bits.
Action DoubleToInteger(Statement& s, Type to, Type from, Reg d, Reg a) {
  s.Take("sat");
  const Range range(to);
  const uint64_t nan = from.bits == 64 || to.bits == 64 ? uint64_t{1} << (to.bits - 1) : 0;
  const Reg wide = s.Temporary(64);
  return Then(Lanewise(wide, {a},
                       [=](double x) -> uint64_t {
                         if (std::isnan(x)) return nan;
                         if (x >= double(range.max)) return range.max;
                         if (x <= double(range.min)) return range.min;
                         return x < 0 ? uint64_t(int64_t(x)) : uint64_t(x);
                       }),
              Move(d, wide));
}

Action FloatToDouble(Type from, bool ftz, Reg d, Reg a) {
  if (from == kF64) return Move(d, a);
  if (from == kF32) {
    return Lanewise(d, {a}, [flush = Flush(ftz)](float x) -> double { return flush(x); });
  }
  return Lanewise(d, {a}, [from](uint32_t x) -> double { return FromHalfType(from, x); });
}

Action RoundToIntegral(Rounding rounding, Reg x) {
  if (rounding == kNearest) return Lanewise(x, {x}, [](double a) { return std::nearbyint(a); });
  if (rounding == kTowardZero) return Lanewise(x, {x}, [](double a) { return std::trunc(a); });
  if (rounding == kDown) return Lanewise(x, {x}, [](double a) { return std::floor(a); });
  return Lanewise(x, {x}, [](double a) { return std::ceil(a); });
}

/// From a double to f16, bf16 or tf32, in the low bits.
auto Narrower(Statement& s, Type to, Rounding rounding) {
  const bool relu = s.Take("relu"), finite = s.Take("satfinite");
  if (relu) s.RequireArch(80);
  return [=, format = FloatFormat::Of(to)](double x) -> uint32_t {
    const uint32_t bits = format.Encode(relu ? Relu(x) : x, rounding);
    return bits - (finite && (bits & ~format.sign()) == format.infinity());
  };
}

Action ToTf32(Statement& s, Type to, Reg d, Reg a) {
  if (s.Take("rna")) {  // Ties go away from zero.
    return Lanewise(d, {a}, [finite = s.Take("satfinite")](uint32_t x) -> uint32_t {
      if ((x & 0x7fffffff) > 0x7f800000) return 0x7fffe000;
      const uint32_t rounded = (x + 0x1000) & ~0x1fffU;
      return finite && (rounded & 0x7fffffff) == 0x7f800000 ? rounded - 0x2000 : rounded;
    });
  }
  s.RequireArch(90);
  const auto narrow = Narrower(s, to, Rounding(s.TakeOne({"rn", "rz"})));
  return Lanewise(d, {a}, [narrow](float x) { return narrow(x) << 13; });
}

Action DoubleToFloat(Statement& s, Type to, Rounding rounding, bool ftz, Reg d, Reg a) {
  if (to == kF64) return Move(d, a);
  if (to.half()) return Lanewise(d, {a}, Narrower(s, to, rounding));
  return Rounded(rounding, Lanewise(d, {a}, [flush = Flush(ftz)](double x) {
                   return Canonical(flush(float(x)));
                 }));
}

Action Convert(Statement& s) {
  const Type to = s.TakeType(), from = s.TakeType();
  if (to == kPred || from == kPred || from.pair || from.kind == Type::kTf32 ||
      ((to.pair || to.kind == Type::kTf32) && from != kF32)) {
    s.Refuse("unsupported types");
  }
  const Reg d = s.Destination(s[0], to, true), a = s.Source(s[1], from, true);
  if (to.integer() && from.integer()) return IntegerToInteger(s, to, from, d, a);
  if (to.kind == Type::kTf32) return ToTf32(s, to, d, a);
  if (to.pair) {
    s.RequireArch(80);
    const auto narrow = Narrower(s, to, Rounding(s.TakeOne({"rn", "rz"})));
    return Lanewise(s, [narrow](float x, float y) { return narrow(x) << 16 | narrow(y); });
  }

  const bool ftz = s.Take("ftz");
  const Reg wide = s.Temporary(64);
  const Rounding integral = Rounding(s.TakeAny({"rni", "rzi", "rmi", "rpi"}));
  const Rounding rounding = to.integer() ? kUnstated : TakeRounding(s);
  if (to.integer() ? integral == kUnstated
                   : rounding == kUnstated && (from.integer() || to.bits < from.bits)) {
    s.Refuse("needs a rounding modifier");
  }
  const bool plain = integral == kUnstated && !s.Has("sat");
  if (plain && to == kF32 && from == kF16) {
    return Lanewise(d, {a}, [](uint32_t x) { return Canonical(FromHalf(x)); });
  }

  Action action;
  if (from.integer()) {  // Straight to f32, since a double cannot hold every 64-bit integer.
    action = Rounded(rounding, WithSourceInteger(s, from, [&]<class T>(T) {
                       if (plain && to == kF32)
                         return Lanewise(d, {a}, [](T x) { return float(x); });
                       return Lanewise(wide, {a}, [](T x) { return double(x); });
                     }));
    if (plain && to == kF32) return action;
  } else {
    action = FloatToDouble(from, ftz, wide, a);
  }
  if (integral != kUnstated) action = Then(action, RoundToIntegral(integral, wide));
  if (to.integer()) return Then(action, DoubleToInteger(s, to, from, d, wide));
  if (s.Take("sat")) {
    action = Then(action, Lanewise(wide, {wide}, [](double x) { return Saturate(x); }));
  }
  return Then(action, DoubleToFloat(s, to, rounding, ftz, d, wide));
}

}  // namespace

Decoders ConvertInstructions() { return {{"cvt", Convert}}; }

}  // namespace sim
