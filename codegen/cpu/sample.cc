// The steps are those of ops/device/axis_sampling.cuh, so the two agree on every tie.
#include "codegen/cpu/math.h"
#include "codegen/cpu/section.h"
#include "ops/samplers.h"

namespace detfuse::cpu {
namespace {

using sampling::Coordinates;
using sampling::Rule;

struct Tap {
  Value low, high, weight = 0.0, inside = true;
};

Value Factor(Code& code, const SampledAxis& axis) {
  if (axis.scale_bits)
    return Cast("bitcast", Cast("trunc", code.Size(*axis.scale_bits), "i32"), "float");
  if (axis.scale != 0) return code.Typed(axis.scale, "float");
  return ToFloat(code.Size(axis.out)) / ToFloat(code.Size(axis.in));
}

Value Position(Code& code, const SampledAxis& axis, const Value& at) {
  const Value out = code.Size(axis.out), from = ToFloat(code.Size(axis.in)), to = ToFloat(out);
  const Value factor = Factor(code, axis);
  Value centre = (at + 0.5) / factor;
  switch (axis.coordinates) {
    case Coordinates::kAsymmetric:
      return at / factor;
    case Coordinates::kPytorchAsymmetric:
      return at * (axis.scale != 0 || axis.scale_bits ? 1.0 / factor : from / to);
    case Coordinates::kAlignCorners:
      return Select(out == 1, 0.0, at * (from - 1.0) / (to - 1.0));
    case Coordinates::kPytorchHalfPixel:
      return Select(out == 1, 0.0, centre - 0.5);
    case Coordinates::kTfHalfPixel:
      return centre;
    case Coordinates::kHalfPixelSymmetric:
      return from / 2.0 * (1.0 - to / (factor * from)) + centre - 0.5;
    case Coordinates::kHalfPixel:
      break;
  }
  return centre - 0.5;
}

Tap Shifted(Code& code, const SampledAxis& axis, const Value& at) {
  const Value in = code.Size(axis.in), index = at - code.Size(axis.before);
  if (axis.rule == Rule::kConstant) return {index, index, 0.0, (index >= 0) & (index < in)};
  const Value period = Max(axis.rule == Rule::kWrap ? in : in * 2 - 2, 1);
  const Value phase = (index % period + period) % period;
  const Value source = axis.rule == Rule::kEdge ? Min(Max(index, 0), in - 1)
                                                : Select(phase < in, phase, period - phase);
  return {source, source};
}

Tap Scaled(Code& code, const SampledAxis& axis, const Value& at) {
  if (axis.rule == Rule::kExact) {
    const Value index =
        (at * code.Size(axis.step) + code.Size(axis.offset)) / code.Size(axis.divisor);
    const Value nearest = Max(Min(index, code.Size(axis.in) - 1), 0);
    return {nearest, nearest};
  }
  // Indices fit in 32 bits, and AVX2 converts no wider vectors.
  const Value free = Position(code, axis, ToFloat(Cast("trunc", code.Typed(at, "i64"), "i32")));
  const Value position = Select(free > 0.0, free, 0.0);
  const Value up = axis.rule == Rule::kCeilIfShrinking ? Factor(code, axis) < 1.0 : false;
  const Value whole = axis.rule == Rule::kCeil               ? Intrinsic("ceil", position)
                      : axis.rule == Rule::kRoundPreferFloor ? Intrinsic("ceil", position - 0.5)
                      : axis.rule == Rule::kRoundPreferCeil
                          ? Intrinsic("floor", position + 0.5)
                          : Select(up, Intrinsic("ceil", position), Intrinsic("floor", position));
  const Value last = code.Size(axis.in) - 1, past = whole >= ToFloat(last);
  const Value low = Select(past, last, Cast("sext", Cast("fptosi", whole, "i32"), "i64"));
  return {low, Select(past, last, low + 1), Select(past, 0.0, position - whole)};
}

Tap TapAt(Code& code, const SampledAxis& axis, const Value& at) {
  if (axis.rule == Rule::kKeep) return {at, at};
  if (axis.rule < Rule::kFloor) return Shifted(code, axis, at);
  if (!axis.inset) return Scaled(code, axis, at);
  const Value index = at - code.Size(axis.before);
  Tap tap = Scaled(code, axis, index);
  tap.inside = (index >= 0) & (index < code.Size(axis.out));
  return tap;
}

// The weighted sum of the elements that the taps name, where `inside`.
Value Blend(Code& code, const Access& load, const Run& run, const std::vector<Tap>& taps,
            const Value& inside) {
  const std::vector<SampledAxis> axes = SampledAxes(*load.sampler);
  const bool gathers = axes[run.axis].rule != Rule::kKeep;
  std::vector<int> blended;
  for (int i = 0; i < std::ssize(axes); ++i) {
    if (axes[i].rule == Rule::kLinear) blended.push_back(i);
  }
  const Memory memory = code.MemoryOf(load, run.axis);
  Value sum;
  for (int corner = 0; corner < 1 << blended.size(); ++corner) {
    Run source = run;
    Value weight = 1.0, offset = 0;
    for (size_t i = 0; i < axes.size(); ++i) {
      const auto bit = std::ranges::find(blended, i);
      const bool high = bit != blended.end() && (corner >> (bit - blended.begin())) % 2 == 1;
      source.at[i] = high ? taps[i].high : taps[i].low;
      offset = offset + source.at[i] * memory.strides[i];
      if (bit != blended.end()) weight = weight * (high ? taps[i].weight : 1.0 - taps[i].weight);
    }
    Value value = gathers ? Widen(Load(memory.base + code.Typed(offset, "i64", code.lanes),
                                       code.lanes, run.mask & inside),
                                  memory.dtype)
                          : code.Read(memory, source, inside);
    if (!value.is_float() && IsFloat(load.sampler->type.dtype)) value = ToFloat(value);
    sum = blended.empty() ? value : corner == 0 ? weight * value : MulAdd(weight, value, sum);
  }
  return sum;
}

}  // namespace

Value Sample(Code& code, const Access& load, const Run& run) {
  const std::vector<SampledAxis> axes = SampledAxes(*load.sampler);
  const bool gathers = axes[run.axis].rule != Rule::kKeep;
  std::vector<Tap> taps;
  Value inside = true;
  for (int i = 0; i < std::ssize(axes); ++i) {
    const Value at = code.Typed(run.at[i], "i64");
    taps.push_back(
        TapAt(code, axes[i],
              gathers && i == run.axis ? at + code.Iota("i64", code.lanes) * run.step : at));
    inside = inside & taps[i].inside;
  }
  const Value number = code.Typed(FillOf(*load.sampler), "float");
  const Value fill = IsFloat(load.sampler->type.dtype) ? number : Narrow(number, DType::kI64);
  if (std::ranges::none_of(axes, &SampledAxis::inset))
    return Select(inside, Blend(code, load, run, taps, inside), fill);
  const Variable result(code.Typed(fill, fill.scalar, code.lanes));  // Margins may be wide.
  code.If(inside.lanes > 0 ? Reduce("or", inside) : inside, [&] {
    result.Set(code.Typed(Select(inside, Blend(code, load, run, taps, inside), fill), fill.scalar,
                          code.lanes));
  });
  return *result;
}

}  // namespace detfuse::cpu
