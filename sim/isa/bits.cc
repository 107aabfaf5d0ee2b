// Moves, logic, shifts and bit fields.
#include <algorithm>

#include "sim/isa/lanewise.h"

namespace sim {
namespace {

template <class T>
constexpr uint32_t kWidth = 8 * sizeof(T);

uint64_t LowBits(uint32_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

/// `mov.b64 d, {a, b}` and `mov.b64 {a, b}, d`, with the lowest part first.
Action PackOrUnpack(Statement& s, Type type) {
  const bool pack = s[1].kind == Operand::kVector;
  const std::vector<Operand> items = s[pack].items;
  if (items.size() == 1) {
    return Move(s.Destination(pack ? s[0] : items[0], type),
                s.Source(pack ? items[0] : s[1], type));
  }
  if (items.size() != 2 && items.size() != 4) s.Refuse("needs a vector of 2 or 4");
  const Type part{Type::kBits, type.total_bits() / int(items.size())};
  const Reg whole = pack ? s.Destination(s[0], type) : s.Source(s[1], type);
  const uint32_t field = LowBits(part.bits);
  Action all;
  for (size_t i = 0; i < items.size(); ++i) {
    const Reg word = i * part.bits < 32 ? whole.low() : whole.high();
    const uint32_t shift = i * part.bits % 32, below = LowBits(shift);
    const Action step = pack ? Lanewise(word, {word, s.Source(items[i], part)},
                                        [=](uint32_t old, uint32_t a) {
                                          return (old & below) | (a & field) << shift;
                                        })
                             : Lanewise(s.Destination(items[i], part), {word},
                                        [=](uint32_t a) { return a >> shift & field; });
    all = all ? Then(all, step) : step;
  }
  return all;
}

Action Mov(Statement& s) {
  const Type type = s.TakeType();
  if (s[0].kind == Operand::kVector || s[1].kind == Operand::kVector) return PackOrUnpack(s, type);
  return Move(s.Destination(s[0], type), s.Source(s[1], type));
}

/// Predicates are words of all zeros or all ones, so they share the code for 32 bits.
template <class Op>
Action Logic(Statement& s) {
  const Type type = s.TakeType();
  const Reg d = s.Destination(s[0], type), a = s.Source(s[1], type);
  const Reg b = s.name() == "not" ? s.Constant(~uint64_t{0}) : s.Source(s[2], type);
  if (d.bits == 64) return Lanewise(d, {a, b}, [](uint64_t x, uint64_t y) { return Op()(x, y); });
  return Lanewise(d, {a, b}, [](uint32_t x, uint32_t y) { return Op()(x, y); });
}

Action LogicalNot(Statement& s) {
  return WithBits(s, s.TakeType(),
                  [&]<class T>(T) { return Lanewise(s, [](T a) -> T { return a == 0; }); });
}

Action Lop3(Statement& s) {
  s.TakeOne({"b32"});
  return Lanewise(s, [table = s.Immediate(4)](uint32_t a, uint32_t b, uint32_t c) {
    uint32_t d = 0;
    for (int i = 0; i < 8; ++i) {
      d |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) & -uint32_t(table >> i & 1);
    }
    return d;
  });
}

Action ShiftLeft(Statement& s) {
  return WithBits(s, s.TakeType(), [&]<class T>(T) {
    return Lanewise(s, [](T a, uint32_t n) -> T { return n < kWidth<T> ? a << n : 0; });
  });
}

Action ShiftRight(Statement& s) {
  return WithInteger(s, s.TakeType(), [&]<class T>(T) {
    return Lanewise(s, [](T a, uint32_t n) -> T {
      return std::is_signed_v<T> || n < kWidth<T> ? a >> std::min(n, kWidth<T> - 1) : 0;
    });
  });
}

Action FunnelShift(Statement& s) {
  s.TakeOne({"b32"});
  const bool left = s.TakeOne({"r", "l"}), clamp = s.TakeOne({"wrap", "clamp"});
  return Lanewise(s, [=](uint32_t a, uint32_t b, uint32_t c) -> uint32_t {
    const uint32_t n = clamp ? std::min(c, 32U) : c & 31;
    return (uint64_t{b} << 32 | a) >> (left ? 32 - n : n);
  });
}

Action Permute(Statement& s) {
  // Each mode is a choice among four ordinary selectors, by the low two bits of `c`.
  static constexpr uint16_t kSelectors[6][4] = {
      {0x3210, 0x4321, 0x5432, 0x6543}, {0x5670, 0x6701, 0x7012, 0x0123},
      {0x0000, 0x1111, 0x2222, 0x3333}, {0x3210, 0x3211, 0x3222, 0x3333},
      {0x0000, 0x1110, 0x2210, 0x3210}, {0x1010, 0x3232, 0x1010, 0x3232}};
  s.TakeOne({"b32"});
  const int mode = s.TakeAny({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"});
  return Lanewise(s, [mode](uint32_t a, uint32_t b, uint32_t c) {
    if (mode >= 0) c = kSelectors[mode][c & 3];
    uint32_t d = 0;
    for (int i = 0; i < 4; ++i, c >>= 4) {
      const uint32_t byte = (uint64_t{b} << 32 | a) >> 8 * (c & 7) & 0xff;
      d |= (c & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return d;
  });
}

Action ExtractField(Statement& s) {
  return WithInteger(s, s.TakeType(), [&]<class T>(T) {
    return Lanewise(s, [](T a, uint32_t position, uint32_t length) -> T {
      position &= 0xff;
      length &= 0xff;
      if (length == 0) return 0;
      const uint64_t kept = LowBits(std::min(length, kWidth<T> - std::min(position, kWidth<T>)));
      const bool fill =
          std::is_signed_v<T> && (a >> std::min(position + length - 1, kWidth<T> - 1) & 1);
      return (a >> position % kWidth<T> & kept) | (fill ? ~kept : 0);
    });
  });
}

Action InsertField(Statement& s) {
  return WithBits(s, s.TakeType(), [&]<class T>(T) {
    return Lanewise(s, [](T a, T b, uint32_t position, uint32_t length) -> T {
      position &= 0xff;
      if (position >= kWidth<T>) return b;
      const uint64_t field = LowBits(length & 0xff) << position;
      return (b & ~field) | (uint64_t{a} << position & field);
    });
  });
}

Action BitMask(Statement& s) {
  s.TakeOne({"b32"});
  return Lanewise(s, [clamp = s.TakeOne({"wrap", "clamp"})](uint32_t a, uint32_t b) -> uint32_t {
    return clamp ? LowBits(std::min(b, 32U)) << std::min(a, 32U) : LowBits(b & 31) << (a & 31);
  });
}

Action ExtendField(Statement& s) {
  const bool is_signed = s.TakeOne({"u32", "s32"}), clamp = s.TakeOne({"wrap", "clamp"});
  return Lanewise(s, [=](uint32_t a, uint32_t b) -> uint32_t {
    const uint32_t kept = LowBits(clamp ? std::min(b, 32U) : b & 31);
    return is_signed && (a & kept & ~(kept >> 1)) ? a | ~kept : a & kept;
  });
}

Action CountBits(Statement& s) {
  return WithBits(s, s.TakeType(), [&]<class T>(T) {
    if (s.name() == "popc") return Lanewise(s, [](T a) { return std::popcount(a); });
    return Lanewise(s, [](T a) { return std::countl_zero(a); });
  });
}

Action FindTopBit(Statement& s) {
  const bool as_shift = s.Take("shiftamt");
  return WithInteger(s, s.TakeType(), [&]<class T>(T) {
    return Lanewise(s, [as_shift](T a) -> uint32_t {
      const uint32_t zeros =
          std::countl_zero(std::make_unsigned_t<T>(std::cmp_less(a, 0) ? ~a : a));
      return zeros == kWidth<T> ? ~0U : as_shift ? zeros : kWidth<T> - 1 - zeros;
    });
  });
}

Action Reverse(Statement& s) {
  return WithBits(s, s.TakeType(), [&]<class T>(T) {
    return Lanewise(s, [](T a) {
      T d = 0;
      for (uint32_t i = 0; i < kWidth<T>; ++i, a >>= 1) d = d << 1 | (a & 1);
      return d;
    });
  });
}

}  // namespace

Decoders BitInstructions() {
  return {{"mov", Mov},
          {"and", Logic<std::bit_and<>>},
          {"or", Logic<std::bit_or<>>},
          {"xor", Logic<std::bit_xor<>>},
          {"not", Logic<std::bit_xor<>>},
          {"cnot", LogicalNot},
          {"lop3", Lop3},
          {"shl", ShiftLeft},
          {"shr", ShiftRight},
          {"shf", FunnelShift},
          {"prmt", Permute},
          {"bfe", ExtractField},
          {"bfi", InsertField},
          {"bmsk", BitMask},
          {"szext", ExtendField},
          {"popc", CountBits},
          {"clz", CountBits},
          {"bfind", FindTopBit},
          {"brev", Reverse}};
}

}  // namespace sim
