// Makes a warp's instruction out of a function of one lane's values.
#pragma once

#include <cfenv>
#include <type_traits>
#include <utility>

#include "sim/isa/isa.h"
#include "sim/ptx/statement.h"

namespace sim {

/// Compiles `body` a second time for AVX2 and picks that copy if the host can run it.
template <class F>
Action Vectorized(F body) {
#ifdef __x86_64__
  struct Wide {
    [[gnu::target("avx2,fma,bmi,bmi2"), gnu::flatten]] void operator()(Warp& warp,
                                                                       Mask mask) const {
      body(warp, mask);
    }
    F body;
  };
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    return Wide{std::move(body)};
  }
#endif
  return body;
}

/// The PTX type of operands that a lane's function takes as `T`.
template <class T>
constexpr Type kTypeOf = std::is_same_v<T, bool>       ? kPred
                         : std::is_floating_point_v<T> ? Type{Type::kFloat, 8 * sizeof(T)}
                                                       : Type{Type::kBits, 8 * sizeof(T)};

template <class T>
T Get(const Row* rows, int lane) {
  if constexpr (sizeof(T) == 8) {
    return std::bit_cast<T>(uint64_t{rows[1][lane]} << 32 | rows[0][lane]);
  } else if constexpr (sizeof(T) == 4) {
    return std::bit_cast<T>(rows[0][lane]);
  } else {
    return static_cast<T>(rows[0][lane]);
  }
}

template <class T>
void Put(Row* rows, int lane, T value) {
  if constexpr (sizeof(T) == 8) {
    rows[0][lane] = std::bit_cast<uint64_t>(value);
    rows[1][lane] = std::bit_cast<uint64_t>(value) >> 32;
  } else if constexpr (sizeof(T) == 4) {
    rows[0][lane] = std::bit_cast<uint32_t>(value);
  } else if constexpr (std::is_same_v<T, bool>) {
    rows[0][lane] = value ? ~0U : 0U;
  } else {
    rows[0][lane] = int32_t{value};
  }
}

template <class Signature>
struct LaneFunction;

template <class F, class R, class... Args>
struct LaneFunction<R (F::*)(Args...) const> {
  using Sources = std::array<Reg, sizeof...(Args)>;

  template <size_t... I>
  static Action Bind(Reg to, Sources from, F f, std::index_sequence<I...>) {
    return Vectorized([=](Warp& warp, Mask mask) {
      const std::array<const Row*, sizeof...(Args)> rows = {&warp[from[I]]...};
      const F local = f;
      Row result[2];
      for (int lane = 0; lane < kLanes; ++lane) {
        Put<R>(result, lane, local(Get<Args>(rows[I], lane)...));
      }
      warp.Set(to, result[0], mask);
      if constexpr (sizeof(R) == 8) warp.Set(to.high(), result[1], mask);
    });
  }
  static Action Bind(Reg to, Sources from, F f) {
    return Bind(to, from, f, std::index_sequence_for<Args...>());
  }

  static Action Decode(Statement& s, F f) {
    size_t next = 1;
    return Bind(s.Destination(s[0], kTypeOf<R>), {s.Source(s[next++], kTypeOf<Args>)...}, f);
  }
};

/// `to = f(from...)` in each lane. `f` also runs on the idle lanes, so it must never trap.
template <class F, class Function = LaneFunction<decltype(&F::operator())>>
Action Lanewise(Reg to, typename Function::Sources from, F f) {
  return Function::Bind(to, from, f);
}

/// The same on the statement's operands, in order, with the types of `f`'s signature.
template <class F>
Action Lanewise(Statement& s, F f) {
  return LaneFunction<decltype(&F::operator())>::Decode(s, f);
}

/// `act(warp, lane)` for one active lane after another.
template <class F>
Action EachLane(F act) {
  return [act](Warp& warp, Mask mask) { ForLanes(mask, [&](int lane) { act(warp, lane); }); };
}

inline void TakeAligned(Statement& s) {
  s.TakeOne({"sync"});
  s.TakeOne({"aligned"});
  s.Converge(Flow::kConverge);
}

inline void RequireWholeWarp(Mask mask, const char* opcode) {
  if (mask == kAllLanes) return;
  Fail(kIllegalInstruction, opcode, " needs all 32 lanes, but has only ", Hex{mask});
}

inline Action Then(Action first, Action second) {
  return [first = std::move(first), second = std::move(second)](Warp& warp, Mask mask) {
    first(warp, mask);
    second(warp, mask);
  };
}

inline Action Move(Reg to, Reg from) {
  if (to.bits != 64) return Lanewise(to, {from}, [](uint32_t a) { return a; });
  return Lanewise(to, {from}, [](uint64_t a) { return a; });
}

/// Follows an action that wrote a narrow integer by filling the top of a 64-bit register.
inline Action Extended(Action action, Reg to, Type type) {
  if (to.bits != 64 || type.total_bits() == 64) return action;
  const int32_t keep = type.kind == Type::kSigned ? -1 : 0;
  return Then(std::move(action),
              Lanewise(to.high(), {to}, [keep](int32_t low) { return low >> 31 & keep; }));
}

/// Calls `make(T{})` with the unsigned integer that is as wide as `type`.
template <class F>
Action WithBits(Statement& s, Type type, F make) {
  if (type.total_bits() == 16) return make(uint16_t{});
  if (type.total_bits() == 32) return make(uint32_t{});
  if (type.total_bits() == 64) return make(uint64_t{});
  s.Refuse("unsupported type");
}

/// The same with the integer that also has its signedness.
template <class F>
Action WithInteger(Statement& s, Type type, F make) {
  if (!type.integer()) s.Refuse("needs an integer type");
  return WithBits(s, type, [&]<class T>(T) {
    return type.kind == Type::kSigned ? make(std::make_signed_t<T>{}) : make(T{});
  });
}

/// In the order of the modifiers .rn, .rz, .rm and .rp.
enum Rounding : int8_t { kUnstated = -1, kNearest, kTowardZero, kDown, kUp };

inline Rounding TakeRounding(Statement& s) { return Rounding(s.TakeAny({"rn", "rz", "rm", "rp"})); }

/// Runs `action` with the host's arithmetic in that rounding mode.
inline Action Rounded(Rounding rounding, Action action) {
  if (rounding <= kNearest) return action;
  const int mode = rounding == kTowardZero ? FE_TOWARDZERO
                   : rounding == kDown     ? FE_DOWNWARD
                                           : FE_UPWARD;
  return [mode, action = std::move(action)](Warp& warp, Mask mask) {
    std::fesetround(mode);
    action(warp, mask);
    std::fesetround(FE_TONEAREST);
  };
}

}  // namespace sim
