// Loads, stores, atomics and address conversion.
#include <atomic>

#include "sim/isa/float_formats.h"

namespace sim {
namespace {

constexpr uint32_t kWidestAccess = 32;

/// Takes the ordering and cache modifiers, and says whether the access is a strong one.
bool TakeOrdering(Statement& s, size_t operands) {
  if (s.Has("L2::cache_hint")) s[operands];  // The cache policy.
  s.Drop({"L1::", "L2::"});
  s.TakeAny({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  s.TakeAny({"cta", "gpu", "sys"});
  return s.TakeAny({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"}) > 0;
}

/// What ld and st have in common: a list of rows, each of which moves one piece of at most a word.
struct Transfer {
  Transfer(Statement& s, bool store) {
    const bool strong = TakeOrdering(s, 2);
    use = store ? (strong ? Use::kStrongWrite : Use::kWrite)
                : (strong ? Use::kStrongRead : Use::kRead);
    if (store && s.Has("const")) s.Refuse("constant memory is read-only");
    address = s.AddressAt(store ? 0 : 1, s.TakeSpace());
    type = s.TakeType();
    const size_t count = 1U << (s.TakeAny({"v2", "v4", "v8"}) + 1);
    bytes = count * type.total_bits() / 8;
    if (bytes == 0 || bytes > kWidestAccess) s.Refuse("unsupported width");
    if (bytes > 16) s.RequireArch(100);
    for (const Operand& item : s.Items(store ? 1 : 0, count)) {
      const Reg reg = store ? s.Source(item, type, true) : s.Destination(item, type, true);
      rows.push_back(reg);
      if (type.bits == 64) rows.push_back(reg.high());
    }
  }

  template <class F>
  Action WithPiece(F make) const {
    const bool is_signed = type.kind == Type::kSigned;
    if (type.total_bits() == 8) return is_signed ? make(int8_t{}) : make(uint8_t{});
    if (type.total_bits() == 16) return is_signed ? make(int16_t{}) : make(uint16_t{});
    return make(uint32_t{});
  }

  Address address;
  Type type;
  Use use;
  uint32_t bytes;
  std::vector<Reg> rows;
};

Action Load(Statement& s) {
  s.Take("nc");
  const Transfer t(s, false);
  // Every lane reads the same kernel parameter.
  const bool uniform =
      s[1].kind == Operand::kLiteral && s[1].literal.bits - kParameterWindow < kWindowBytes;
  Action action = t.WithPiece([&]<class T>(T) {
    return Vectorized([t, uniform](Warp& warp, Mask mask) {
      Accessor memory(warp, t.address.space, t.use, t.bytes);
      ForLanes(uniform ? mask & -mask : mask, [&](int lane) {
        const std::byte* data = memory.At(lane, t.address.Generic(warp, lane), t.bytes);
        for (const Reg reg : t.rows) {
          Put(&warp[reg], lane, Peek<T>(data));
          data += sizeof(T);
          if (!uniform) continue;
          Row same;
          same.fill(warp[reg][lane]);
          warp.Set(reg, same, mask);
        }
      });
      if (t.use == Use::kStrongRead) std::atomic_thread_fence(std::memory_order_seq_cst);
    });
  });
  for (const Reg reg : t.rows) action = Extended(action, reg, t.type);
  return action;
}

Action Store(Statement& s) {
  const Transfer t(s, true);
  return t.WithPiece([&]<class T>(T) {
    return Vectorized([t](Warp& warp, Mask mask) {
      if (t.use == Use::kStrongWrite) std::atomic_thread_fence(std::memory_order_seq_cst);
      Accessor memory(warp, t.address.space, t.use, t.bytes);
      ForLanes(mask, [&](int lane) {
        std::byte value[kWidestAccess];
        for (size_t i = 0; i < t.rows.size(); ++i) {
          Poke<T>(value + i * sizeof(T), warp[t.rows[i]][lane]);
        }
        std::byte* data = memory.At(lane, t.address.Generic(warp, lane), t.bytes, value);
        if (t.bytes == sizeof(T)) {
          std::memcpy(data, value, sizeof(T));
        } else {
          std::memcpy(data, value, t.bytes);
        }
      });
    });
  });
}

enum AtomicOp { kAnd, kOr, kXor, kExchange, kCompareAndSwap, kAdd, kInc, kDec, kMin, kMax };

uint64_t AddFloats(Type type, uint64_t a, uint64_t b, bool global) {
  if (type == kF64) {
    return std::bit_cast<uint64_t>(std::bit_cast<double>(a) + std::bit_cast<double>(b));
  }
  if (type == kF32) {
    const Flush flush(global);
    const float x = std::bit_cast<float>(uint32_t(a)), y = std::bit_cast<float>(uint32_t(b));
    return std::bit_cast<uint32_t>(Canonical(flush(flush(x) + flush(y))));
  }
  uint32_t packed = 0;
  for (int shift = 0; shift < type.total_bits(); shift += 16) {
    const double sum = double{FromHalfType(type, a >> shift)} + FromHalfType(type, b >> shift);
    packed |= FloatFormat::Of(type).Encode(sum) << shift;
  }
  return packed;
}

template <class T>
T Combine(AtomicOp op, Type type, T old, T b, T c, bool global) {
  using Signed = std::make_signed_t<T>;
  const bool less = type.kind == Type::kSigned ? Signed(old) < Signed(b) : old < b;
  switch (op) {
    case kAnd:
      return old & b;
    case kOr:
      return old | b;
    case kXor:
      return old ^ b;
    case kExchange:
      return b;
    case kCompareAndSwap:
      return old == b ? c : old;
    case kAdd:
      return type.integer() ? old + b : AddFloats(type, old, b, global);
    case kInc:
      return old >= b ? 0 : old + 1;
    case kDec:
      return old == 0 || old > b ? b : old - 1;
    case kMin:
      return less ? old : b;
    case kMax:
      return less ? b : old;
  }
  return old;
}

/// atom, and red, which has no destination.
Action Atomic(Statement& s) {
  const auto op =
      AtomicOp(s.TakeOne({"and", "or", "xor", "exch", "cas", "add", "inc", "dec", "min", "max"}));
  const Type type = s.TakeType();
  if (!type.integer() && op != kAdd) s.Refuse("unsupported type");
  if (type.half()) s.TakeOne({"noftz"});
  const size_t first = s.name() == "atom" ? 1 : 0;
  TakeOrdering(s, first + 2 + (op == kCompareAndSwap));
  const Reg d = first ? s.Destination(s[0], type) : s.Temporary(type.total_bits());
  const Address address = s.AddressAt(first, s.TakeSpace());
  const Reg b = s.Source(s[first + 1], type);
  const Reg c = op == kCompareAndSwap ? s.Source(s[first + 2], type) : b;
  return WithBits(s, type, [&]<class T>(T) -> Action {
    return [=](Warp& warp, Mask mask) {
      Accessor memory(warp, address.space, Use::kStrongWrite, sizeof(T));
      ForLanes(mask, [&](int lane) {
        const uint64_t at = address.Generic(warp, lane);
        const std::atomic_ref<T> cell(*reinterpret_cast<T*>(memory.At(lane, at, sizeof(T))));
        T stored = cell.load(), next = 0;
        do {
          next = ~Combine<T>(op, type, ~stored, Get<T>(&warp[b], lane), Get<T>(&warp[c], lane),
                             at >= kGlobalWindow);
        } while (!cell.compare_exchange_weak(stored, next));
        Put<T>(&warp[d], lane, ~stored);
      });
    };
  });
}

Action ConvertAddress(Statement& s) {
  const uint64_t window = WindowOf(s.TakeSpace());
  s.TakeOne({"u64"});
  return Lanewise(s, [shift = s.Take("to") ? -window : window](uint64_t a) { return a + shift; });
}

Action IsInSpace(Statement& s) {
  const Space space = s.TakeSpace();
  const uint64_t window = space == Space::kGeneric ? kParameterWindow : WindowOf(space);
  return Lanewise(s, [window](uint64_t a) {
    return window == 0 ? a < kSharedWindow || a >= kParameterWindow : a - window < kWindowBytes;
  });
}

/// A hint, which never faults.
Action Prefetch(Statement& s) {
  s.Drop({"L1", "L2", "tensormap"});
  s.AddressAt(0, s.TakeSpace());
  return [](Warp&, Mask) {};
}

}  // namespace

Decoders LoadStoreInstructions() {
  return {{"ld", Load},
          {"ldu", Load},
          {"st", Store},
          {"atom", Atomic},
          {"red", Atomic},
          {"cvta", ConvertAddress},
          {"isspacep", IsInSpace},
          {"prefetch", Prefetch}};
}

}  // namespace sim
