#include "codegen/cpu/math.h"

#include <cmath>
#include <numbers>

#include "base/lists.h"

namespace detfuse::cpu {
namespace {

constexpr double kLn2High = 0x1.62e4p-1;  // Its product with an exponent is exact.

Value Bits(const Value& x) { return Cast("bitcast", x, "i32"); }
Value FromBits(const Value& bits) { return Cast("bitcast", bits, "float"); }

// The coefficients go from the highest power down.
Value Polynomial(const Value& x, const std::vector<double>& coefficients) {
  Value sum = coefficients[0];
  for (size_t i = 1; i < coefficients.size(); ++i) sum = MulAdd(sum, x, coefficients[i]);
  return sum;
}

Value ToDouble(const Value& x) { return Cast("fpext", x, "double"); }
Value FromDouble(const Value& x) { return Cast("fptrunc", x, "float"); }

// With x = m * 2^e and m near 1, log m = 2 atanh((m - 1) / (m + 1)). The result is
// e * of_two + log m * of_e, where those are the logarithms of 2 and of Euler's number.
Value Log(const Value& x, double of_two, double of_e, bool in_double = false) {
  const auto wide = [&](const Value& value) { return in_double ? ToDouble(value) : value; };
  const Value tiny = x < 0x1p-126, bits = Bits(Select(tiny, x * 0x1p24, x));
  const Value e = (bits - 0x3f3504f3) >> 23, m = FromBits(bits - (e << 23));  // From sqrt(1/2).
  const Value s = (wide(m) - 1.0) / (wide(m) + 1.0);
  std::vector<double> series;
  for (int power = in_double ? 15 : 9; power > 0; power -= 2) series.push_back(2. / power * of_e);
  const Value log =
      MulAdd(wide(ToFloat(e) - Select(tiny, 24.0, 0.0)), of_two, s * Polynomial(s * s, series));
  return Select(x == 0.0, -INFINITY, Select(x < 0.0, NAN, Select(x < INFINITY, log, wide(x))));
}

// 2^(y log2 |x|), in float64, so that a power which fp32 can hold is exact.
Value Pow(const Value& x, const Value& y) {
  constexpr double kRounder = 0x1.8p52 + 1023;  // It leaves a biased exponent in the low bits.
  const Value size = Intrinsic("fabs", x), log = Log(size, 1, std::numbers::log2e, true);
  const Value z = Min(Max(ToDouble(y) * log, -200.0), 200.0), shifted = z + kRounder;
  std::vector<double> series = {1};
  for (int power = 1; power <= 10; ++power)
    series.insert(series.begin(), series[0] * std::numbers::ln2 / power);
  const Value scale = Cast("bitcast", Cast("bitcast", shifted, "i64") << 52, "double");
  const Value general = FromDouble(Polynomial(z - (shifted - kRounder), series) * scale);
  const Value power = Select((y == 0.0) | (x == 1.0) | ((size == 1.0) & (y == y)), 1.0, general);
  const Value whole = Intrinsic("floor", y);
  const Value odd = (whole == y) & (Intrinsic("floor", y * 0.5) * 2.0 != y);
  return Select((x < 0.0) & (x > -INFINITY) & (whole != y), NAN,
                Select(odd & (Bits(x) < 0), power * -1.0, power));
}

// Long division, 28 bits at a time, for which each step is exact in float64.
Value Fmod(const Value& x, const Value& y) {
  const Value size = Intrinsic("fabs", x), divisor = Intrinsic("fabs", y);
  Value rest = ToDouble(size);
  for (int shift = 252; shift >= 0; shift -= 28) {
    const Value unit = ToDouble(divisor) * std::ldexp(1.0, shift);
    rest = rest - Intrinsic("floor", rest / unit) * unit;
  }
  return Select(size < divisor, x, FromDouble(rest) * Select(Bits(x) < 0, -1.0, 1.0));
}

// The angle is first reduced to a share of a turn. All but the last piece of 1 / (2 pi) have 29
// bits, so their products with a float are exact in float64, however large that is.
Value Sine(const Value& x, bool cosine) {
  constexpr double kPieces[] = {0x1.45f306dp-3,  0x1.9391054p-32,  0x1.4fe13abp-61,
                                0x1.d1f534dp-90, 0x1.b81b6c5p-119, 0x1.5993c439041fep-150};
  const auto fraction = [](const Value& value) { return value - Intrinsic("rint", value); };
  Value turns = 0.0;
  for (const double piece : kPieces) turns = fraction(fraction(ToDouble(x) * piece) + turns);
  const Value near =
      cosine ? 0.25 - Intrinsic("fabs", turns) : Max(Min(turns, 0.5 - turns), -0.5 - turns);
  const Value angle = near * (2 * std::numbers::pi);
  std::vector<double> series = {1};
  for (int power = 3; power <= 13; power += 2)
    series.insert(series.begin(), -series[0] / (power * (power - 1)));
  const Value result = FromDouble(angle * Polynomial(angle * angle, series));
  return cosine ? result : Select(x == 0.0, x, result);
}

// exp(-x) is added to 1, so it need not be a subnormal, and may overflow a little early.
Value Sigmoid(const Value& x) {
  const auto [near, power] = Decay(Min(Max(x, -89.0), 32.0), 0);
  return 1.0 / MulAdd(near, power, 1.0);
}

Value Tanh(const Value& x) {
  const Value series = x * Polynomial(x * x, {62. / 2835, -17. / 315, 2. / 15, -1. / 3, 1});
  return Select(Intrinsic("fabs", x) < 0.3, series, 1.0 - 2.0 / (Exp(x + x) + 1.0));
}

// As in formula.cuh: a divisor of 0 or -1 never reaches the instruction.
Value Divide(const Value& a, const Value& b, bool remainder) {
  const Value trivial = (b == 0) | (b == -1), divisor = Select(trivial, 1, b);
  if (!remainder) return Select(trivial, a * b, a / divisor);
  const Value rest = a % divisor;
  return Select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest);
}

}  // namespace

std::string StoredAs(DType type) {
  return type == DType::kF32 ? "float" : Cat("i", 8 * SizeOf(type));
}

Value Widen(const Value& stored, DType type) {
  if (type == DType::kF16) return Cast("fpext", Cast("bitcast", stored, "half"), "float");
  if (type == DType::kBF16) return FromBits(Cast("zext", stored, "i32") << 16);
  if (type == DType::kF32) return stored;
  return Cast(type == DType::kU8 || type == DType::kBool ? "zext" : "sext", stored, "i64");
}

Value Narrow(const Value& wide, DType type) {
  if (type == DType::kBool) return Cast("zext", wide != 0, "i8");
  if (!IsFloat(type) && !wide.is_float()) return Cast("trunc", wide, StoredAs(type));
  Value x = ToFloat(wide);
  if (type == DType::kF32) return x;
  if (type == DType::kF16) return Cast("bitcast", Cast("fptrunc", x, "half"), "i16");
  if (type == DType::kBF16) {
    const Value rounded = (Bits(x) + 0x7fff + ((Bits(x) >> 16) & 1)) >> 16;
    return Cast("trunc", Select(x != x, 0x7fc0, rounded), "i16");
  }
  const bool large = type == DType::kI64;
  const Value whole =
      Select(Intrinsic("fabs", x) < (large ? 0x1p63 : 0x1p31),
             Cast("fptosi", x, large ? "i64" : "i32"), large ? INT64_MIN : INT32_MIN);
  return Cast("trunc", whole, StoredAs(type));
}

Value ToFloat(const Value& x) {
  return x.function ? Cast("sitofp", x, "float") : Value(static_cast<double>(*x.known));
}

// exp x = 2^n * exp r, with r near 0. The power is applied in two halves, each a normal float.
Value Exp(const Value& x) {
  constexpr double kRounder = 0x1.8p23;
  const Value clamped = Min(Max(x, -104.0), 89.0);
  const Value shifted = MulAdd(clamped, std::numbers::log2e, kRounder), n = shifted - kRounder;
  const Value r = MulAdd(n, kLn2High - std::numbers::ln2, MulAdd(n, -kLn2High, clamped));
  const Value power = Bits(shifted) - 0x4b400000, half = power >> 1;
  return Polynomial(r, {1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1, 1}) *
         FromBits((half + 127) << 23) * FromBits((power - half + 127) << 23);
}

std::pair<Value, Value> Decay(const Value& x, int shift) {
  const double rounder = 0x1.8p23 + 127 + shift;  // It leaves a biased exponent in the low bits.
  const Value shifted = MulAdd(x, -std::numbers::log2e, rounder), n = shifted - rounder;
  const Value r = MulAdd(n, std::numbers::ln2 - kLn2High, MulAdd(n, kLn2High, x));
  return {Polynomial(r, {-0.00829030621, 0.0418979761, -0.166676366, 0.499991492, -0.999999707, 1}),
          FromBits(Bits(shifted) << 23)};
}

Value Compute(const Formula& formula, const Values& operands) {
  using enum FormulaKind;
  const bool in_float = operands[0].is_float();
  const auto number = [&](float value) {
    return operands[0].function->Typed(in_float ? Value(value) : Value(CastElement<int64_t>(value)),
                                       operands[0].scalar);
  };
  const Values x = ListOf(formula.arguments, [&](auto& step) { return Compute(step, operands); });
  switch (formula.kind) {
    case kOperand:
      return operands[formula.operand];
    case kNumber:
      return number(formula.number);
    case kAdd:
      return x[0] + x[1];
    case kSub:
      return x[0] - x[1];
    case kMul:
      return x[0] * x[1];
    case kDiv:
      return in_float ? x[0] / x[1] : Divide(x[0], x[1], false);
    case kMod:
      return Divide(x[0], x[1], true);
    case kMin:
      return Min(x[0], x[1]);
    case kMax:
      return Max(x[0], x[1]);
    case kSqrt:
      return Intrinsic("sqrt", x[0]);
    case kSigmoid:
      return Sigmoid(x[0]);
    case kTanh:
      return Tanh(x[0]);
    case kExp:
      return Exp(x[0]);
    case kLog:
      return Log(x[0], std::numbers::ln2, 1);
    case kLog2:
      return Log(x[0], 1, std::numbers::log2e);
    case kSin:
    case kCos:
      return Sine(x[0], formula.kind == kCos);
    case kPow:
      return Pow(x[0], x[1]);
    case kFmod:
      return Fmod(x[0], x[1]);
    case kFloor:
      return Intrinsic("floor", x[0]);
    case kRound:
      return Intrinsic("rint", x[0]);
    case kEqual:
      return Select(x[0] == x[1], number(1), number(0));
    case kLess:
      return Select(x[0] < x[1], number(1), number(0));
    case kSelect:
      break;
  }
  return Select(x[0] != 0, x[1], x[2]);
}

Values AddNeighbours(Values vectors, int count) {
  for (; count > 1; count /= 2) {
    Values halved;
    for (size_t j = 0; j < vectors.size(); j += 2) {
      const auto every_other = [&](int first) {
        return Shuffle(vectors[j], j + 1 < vectors.size() ? vectors[j + 1] : 0.0, vectors[j].lanes,
                       [&](int lane) { return 2 * lane + first; });
      };
      const Value even = every_other(0);
      halved.push_back(even + every_other(1));
    }
    vectors = std::move(halved);
  }
  return vectors;
}

}  // namespace detfuse::cpu
