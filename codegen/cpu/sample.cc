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

// Indices fit in 32 bits, and AVX2 converts no wider vectors.
Value Short(const Value& index) { return Cast("trunc", index, "i32"); }
Value Long(const Value& index) {
  return index.known ? Value(*index.known) : Cast("sext", index, "i64");
}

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

// Vectors of integers are divided lane by lane. So only the first lane is divided as one, and the
// others' distances from it in float64, which holds them exactly.
Value Nearest(Code& code, const SampledAxis& axis, const Value& at, const Value& lane) {
  const Value step = code.Size(axis.step), divisor = code.Size(axis.divisor);
  const Value first = at * step + code.Size(axis.offset), last = code.Size(axis.in) - 1;
  if (lane.lanes == 0 || step.known > kMaxExtent)
    return Max(Min((first + Long(lane) * step) / divisor, last), 0);
  const auto real = [](const Value& x) { return Cast("sitofp", x, "double"); };
  const Value index =
      real(first / divisor) +
      Intrinsic("floor", (real(first % divisor) + real(lane) * real(step)) / real(divisor));
  const Value limit = real(last), capped = Select(index < limit, index, limit);
  return Long(Cast("fptosi", Select(capped > 0.0, capped, 0.0), "i32"));
}

// If an axis only repeats each element, a power of two times, the logarithm of that.
std::optional<int> Doublings(const SampledAxis& axis) {
  constexpr int kMostDoublings = 5;
  if (axis.rule != Rule::kFloor || axis.scale_bits ||
      (axis.coordinates != Coordinates::kAsymmetric &&
       axis.coordinates != Coordinates::kPytorchAsymmetric))
    return std::nullopt;
  for (int doublings = 1; doublings <= kMostDoublings; ++doublings) {
    const int times = 1 << doublings;
    if (axis.out == axis.in * times && (axis.scale == 0 || axis.scale == times)) return doublings;
  }
  return std::nullopt;
}

// `lane` is how far each lane lies from `at`.
Tap Scaled(Code& code, const SampledAxis& axis, const Value& at, const Value& lane) {
  if (axis.rule == Rule::kExact) {
    const Value nearest = Nearest(code, axis, at, lane);
    return {nearest, nearest};
  }
  if (const auto doublings = Doublings(axis); doublings && lane.lanes == 0) {
    // The only step that rounds is that of a long axis's index to a float.
    const bool fits = axis.out.constant().value_or(INT64_MAX) <= 1 << 24;
    const auto rounded = [&](const Value& x) {
      return fits ? x : Cast("fptosi", ToFloat(x), "i64");
    };
    const Value whole = Max(rounded(at), 0) >> *doublings, last = code.Size(axis.in) - 1;
    const Value nearest = Select(whole >= rounded(last), last, whole);
    return {nearest, nearest};
  }
  const Value free = Position(code, axis, ToFloat(Short(at) + lane));
  const Value position = Select(free > 0.0, free, 0.0);
  const Value up = axis.rule == Rule::kCeilIfShrinking ? Factor(code, axis) < 1.0 : false;
  const Value whole = axis.rule == Rule::kCeil               ? Intrinsic("ceil", position)
                      : axis.rule == Rule::kRoundPreferFloor ? Intrinsic("ceil", position - 0.5)
                      : axis.rule == Rule::kRoundPreferCeil
                          ? Intrinsic("floor", position + 0.5)
                          : Select(up, Intrinsic("ceil", position), Intrinsic("floor", position));
  const Value last = Short(code.Size(axis.in) - 1), past = whole >= ToFloat(last);
  const Value low = Select(past, last, Cast("fptosi", whole, "i32"));
  if (axis.rule != Rule::kLinear) return {Long(low), Long(low)};
  return {Long(low), Long(Select(past, last, low + 1)), Select(past, 0.0, position - whole)};
}

Tap TapAt(Code& code, const SampledAxis& axis, const Value& at, const Value& lane) {
  if (axis.rule == Rule::kKeep) return {at, at};
  if (axis.rule < Rule::kFloor) return Shifted(code, axis, at + Long(lane));
  if (!axis.inset) return Scaled(code, axis, at, lane);
  const Value first = at - code.Size(axis.before), index = first + Long(lane);
  Tap tap = Scaled(code, axis, first, lane);
  tap.inside = (index >= 0) & (index < code.Size(axis.out));
  return tap;
}

// Lane i is lane `index[i]`, modulo their number, of `x`.
Value Permute(Code& code, const Value& x, const Value& index) {
  return code.Call("float", code.lanes,
                   code.lanes == 16 ? "x86.avx512.permvar.sf.512" : "x86.avx2.permps", {x, index});
}

Value Lane(const Value& x, int lane) {
  return x.function->Define(
      x.scalar, 0, Cat("extractelement <", x.lanes, " x ", x.scalar, "> ", x.name, ", i32 ", lane));
}

// The elements at `corners`, which have an index for each lane along the run's axis. Where those
// lie within a few vectors of a row, it loads these and permutes them, which is several times as
// fast as a gather.
Values Pick(Code& code, const Access& load, const Run& run, const std::vector<Values>& corners,
            const Value& inside, const Value& row_inside) {
  constexpr int kMostVectors = 4;
  const int axis = run.axis, lanes = code.lanes;
  Memory memory = code.MemoryOf(load, axis);
  const auto gather = [&](const Values& at) {
    Value offset = 0;
    for (size_t i = 0; i < at.size(); ++i) offset = offset + at[i] * memory.strides[i];
    return Widen(Load(memory.base + code.Typed(offset, "i64", lanes), lanes, run.mask & inside),
                 memory.dtype);
  };
  const Rule rule = SampledAxes(*load.sampler)[axis].rule;
  const bool ascends = rule >= Rule::kFloor || rule == Rule::kConstant || rule == Rule::kEdge;
  if (lanes < 8 || !ascends || !IsFloat(memory.dtype) || load.view.defaults.strides[axis] != 1)
    return ListOf(corners, gather);

  const Value extent = code.Size(load.view.shape[axis]);
  const bool scaled = rule >= Rule::kFloor;  // Its indices are on the axis, and so fit in 32 bits.
  const auto lane = [&](const Value& x, int i) {
    return scaled ? Long(Lane(Short(x), i)) : Lane(x, i);
  };
  const Value first = Max(lane(corners.front()[axis], 0), 0),
              count = Min(lane(corners.back()[axis], lanes - 1) + 1, extent) - first;
  const std::vector<Variable> picked = Variables(corners.size(), code.Splat(0));
  Memory row = memory;
  row.strides[axis] = 1;
  const auto permute = [&](const Value& skipped) {
    const Value start = first + skipped, mask = code.Mask(extent - start);
    for (size_t i = 0; i < corners.size(); ++i) {
      Values at = corners[i];
      const Value index = Short(std::exchange(at[axis], start)) - Short(start);
      // A kernel that walks down the columns hides the rows from the CPU's own prefetcher.
      if (corners[i][axis].name == corners[0][axis].name)
        Prefetch(AddressOf(row, at) + 2 * kLineFloats);
      const Value vector = Permute(code, code.Read(row, {at, axis, mask}, row_inside), index);
      picked[i].Set(skipped.is(0) ? vector : Select(index >= 0, vector, *picked[i]));
    }
  };
  code.If((memory.strides[axis] == 1) & (count > 0) & (count <= kMostVectors * lanes),
          [&] {
            permute(0);  // Apart, since it is often the only one.
            code.For(lanes, count, lanes, permute);
          },
          [&] {
            for (size_t i = 0; i < corners.size(); ++i) picked[i].Set(gather(corners[i]));
          });
  return ListOf(picked, [](const Variable& value) { return *value; });
}

// The weighted sum of the elements that the taps name, where `inside`.
Value Blend(Code& code, const Access& load, const Run& run, const std::vector<Tap>& taps,
            const Value& inside) {
  const std::vector<SampledAxis> axes = SampledAxes(*load.sampler);
  std::vector<Values> corners = {ListOf(taps, &Tap::low)};
  Values weights = {1.0};
  Value row_inside = true;
  for (int i = 0; i < std::ssize(axes); ++i) {
    if (i != run.axis) row_inside = row_inside & taps[i].inside;
    if (axes[i].rule != Rule::kLinear) continue;
    for (size_t low = 0, lows = corners.size(); low < lows; ++low) {
      Values high = corners[low];
      high[i] = taps[i].high;
      corners.push_back(high);
      weights.push_back(lows == 1 ? taps[i].weight : weights[low] * taps[i].weight);
      weights[low] = lows == 1 ? 1.0 - taps[i].weight : weights[low] * (1.0 - taps[i].weight);
    }
  }
  const auto read = [&](const Values& at) {
    return code.Read(code.MemoryOf(load, run.axis), {at, run.axis, run.mask, run.step}, inside);
  };
  Values values = axes[run.axis].rule == Rule::kKeep
                      ? ListOf(corners, read)
                      : Pick(code, load, run, corners, inside, row_inside);
  if (IsFloat(load.sampler->type.dtype)) values = ListOf(values, ToFloat);
  Value sum = values.size() == 1 ? values[0] : weights[0] * values[0];
  for (size_t i = 1; i < values.size(); ++i) sum = MulAdd(weights[i], values[i], sum);
  return sum;
}

}  // namespace

Value Sample(Code& code, const Access& load, const Run& run) {
  const std::vector<SampledAxis> axes = SampledAxes(*load.sampler);
  const bool gathers = axes[run.axis].rule != Rule::kKeep;
  std::vector<Tap> taps;
  Value inside = true;
  for (int i = 0; i < std::ssize(axes); ++i) {
    const Value lane =
        gathers && i == run.axis ? code.Iota("i32", code.lanes) * run.step : code.Typed(0, "i32");
    taps.push_back(TapAt(code, axes[i], code.Typed(run.at[i], "i64"), lane));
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
