// Float arithmetic. Approximate instructions are computed to the host's full accuracy.
#include "sim/isa/float_formats.h"

namespace sim {
namespace {

template <class T, size_t>
using Each = T;

/// f16 and bf16, single or in pairs: computed in double and rounded once.
Action HalfArithmetic(Statement& s, Type type, size_t arity,
                      const std::function<double(const std::array<double, 3>&)>& f) {
  const bool ftz = s.Take("ftz"), sat = s.Take("sat"), relu = s.Take("relu");
  s.Take("rn");
  const Reg d = s.Destination(s[0], type);
  std::vector<Reg> sources(arity);
  for (size_t i = 0; i < arity; ++i) sources[i] = s.Source(s[i + 1], type);
  const FloatFormat format = FloatFormat::Of(type);
  return [=](Warp& warp, Mask mask) {
    ForLanes(mask, [&](int lane) {
      uint32_t packed = 0;
      for (int shift = 0; shift < type.total_bits(); shift += 16) {
        std::array<double, 3> values{};
        for (size_t i = 0; i < arity; ++i) {
          values[i] = FromHalfType(type, warp[sources[i]][lane] >> shift, ftz);
        }
        const double exact = f(values);
        uint32_t bits = format.Encode(sat ? Saturate(exact) : relu ? Relu(exact) : exact);
        if (ftz && (bits & format.infinity()) == 0) bits &= format.sign();
        packed |= bits << shift;
      }
      warp[d][lane] = packed;
    });
  };
}

template <class F, size_t... I>
Action Arithmetic(Statement& s, F f, std::index_sequence<I...>) {
  const Type type = s.TakeType();
  if (type.half()) {
    return HalfArithmetic(s, type, sizeof...(I),
                          [f](const std::array<double, 3>& x) { return f(x[I]...); });
  }
  const Rounding rounding = TakeRounding(s);
  const Flush flush(s.Take("ftz"));
  if (type == kF64)
    return Rounded(rounding, Lanewise(s, [f](Each<double, I>... x) { return f(x...); }));
  if (type != kF32) s.Refuse("unsupported type");
  Action action = Rounded(rounding, Lanewise(s, [f, flush](Each<float, I>... x) {
                            return Canonical(flush(f(flush(x)...)));
                          }));
  if (!s.Take("sat")) return action;
  const Reg d = s.Destination(s[0], type);
  return Then(action, Lanewise(d, {d}, [](float x) { return Saturate(x); }));
}

/// `f` is generic: it is given floats or doubles.
template <size_t kArity, class F>
Action Arithmetic(Statement& s, F f) {
  return Arithmetic(s, f, std::make_index_sequence<kArity>());
}

template <class Op>
Action Binary(Statement& s) {
  return Arithmetic<2>(s, Op());
}

Action Fma(Statement& s) {
  return Arithmetic<3>(s, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
}

Action Divide(Statement& s) {
  if (s.Take("approx")) {  // Multiplies by a reciprocal that underflows to zero.
    return Arithmetic<2>(s, [](auto a, auto b) {
      return std::abs(b) > 0x1p126F ? a * std::copysign(decltype(b){0}, b) : a / b;
    });
  }
  s.Take("full");
  return Binary<std::divides<>>(s);
}

Action MinOrMax(Statement& s) {
  const bool is_min = s.name() == "min", keep_nan = s.Take("NaN");
  if (keep_nan || s.PeekType().half()) s.RequireArch(80);
  const auto choose = [=](auto a, auto b) {
    if (std::isnan(a) || std::isnan(b)) return std::isnan(a) == keep_nan ? a : b;
    const bool less = a < b || (a == b && std::signbit(a));
    return less == is_min ? a : b;
  };
  if (s.size() == 3) return Arithmetic<2>(s, choose);
  s.RequireArch(100);
  return Arithmetic<3>(s, [=](auto a, auto b, auto c) { return choose(choose(a, b), c); });
}

Action CopySign(Statement& s) {
  if (s.TakeOne({"f32", "f64"}) == 0) {
    return Lanewise(s, [](float a, float b) { return std::copysign(b, a); });
  }
  return Lanewise(s, [](double a, double b) { return std::copysign(b, a); });
}

Action Approximate(Statement& s, double (*f)(double)) {
  s.TakeOne({"approx"});
  return Arithmetic<1>(s, [f](auto a) -> decltype(a) { return f(a); });
}

}  // namespace

Decoders FloatInstructions() {
  return {
      {"add", Binary<std::plus<>>},
      {"sub", Binary<std::minus<>>},
      {"mul", Binary<std::multiplies<>>},
      {"fma", Fma},
      {"mad", Fma},
      {"div", Divide},
      {"min", MinOrMax},
      {"max", MinOrMax},
      {"copysign", CopySign},
      {"neg", [](Statement& s) { return Arithmetic<1>(s, std::negate<>()); }},
      {"abs", [](Statement& s) { return Arithmetic<1>(s, [](auto a) { return std::abs(a); }); }},
      {"rcp",
       [](Statement& s) {
         s.Take("approx");
         return Arithmetic<1>(s, [](auto a) { return 1 / a; });
       }},
      {"sqrt",
       [](Statement& s) {
         s.Take("approx");
         return Arithmetic<1>(s, [](auto a) { return std::sqrt(a); });
       }},
      {"rsqrt", [](Statement& s) { return Approximate(s, [](double a) { return 1 / sqrt(a); }); }},
      {"ex2", [](Statement& s) { return Approximate(s, exp2); }},
      {"lg2", [](Statement& s) { return Approximate(s, log2); }},
      {"sin", [](Statement& s) { return Approximate(s, sin); }},
      {"cos", [](Statement& s) { return Approximate(s, cos); }},
      {"tanh",
       [](Statement& s) {
         s.RequireArch(75);
         return Approximate(s, tanh);
       }},
  };
}

}  // namespace sim
