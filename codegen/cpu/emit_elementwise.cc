#include <cmath>

#include "codegen/cpu/emit.h"
#include "codegen/cpu/math.h"
#include "codegen/cpu/product.h"
#include "codegen/cpu/section.h"
#include "codegen/cpu/taps.h"

namespace detfuse::cpu {
namespace {

// Folds the taps of one output that lie on the map.
Value FoldTaps(Code& code, const Slide& axis, const Value& output,
               const std::function<Value(const Value&)>& read) {
  const bool averages = code.schedule.anchor->is(op::kAvgPool);
  const Variable result(code.Splat(averages ? 0 : -INFINITY));
  code.For(axis.TapsBefore(output, 0), axis.TapsBefore(output, axis.in), 1, [&](const Value& tap) {
    const Value value = read(axis.At(output, tap));
    result.Set(averages ? *result + value : Max(*result, value));
  });
  return *result;
}

// Pools down the columns that the region's row needs, and returns what then pools along it.
Given Pool(Code& code, const Region& region, int64_t width) {
  const Node& pool = *code.schedule.anchor;
  const Window window = WindowOf(pool);
  const Slide y(code, window[0]), x(code, window[1]);
  const Values& at = region.at;
  const int64_t pitch = Pitch(code.cpu, width);
  const Value columns = code.Scratch(window[1].in * pitch), left = Max(x.At(at[3], 0), 0);
  code.For(left, Min(x.At(at[3] + region.second.count - 1, x.taps - 1) + 1, x.in), 1,
           [&](const Value& column) {
             code.ForEachRun(region.first, [&](const Value& c, const Value& mask) {
               Store(columns + ((column - left) * pitch + c),
                     FoldTaps(code, y, at[2], [&](const Value& row) {
                       return ReadMap(code, {{at[0], at[1] + c, row, column}, 1, mask});
                     }));
             });
           });
  return [=, &code, &pool](const Run& run, const Value& c, const Value&) {
    Value result = FoldTaps(code, x, run.at[3], [&](const Value& column) {
      return Load(columns + ((column - left) * pitch + c), code.lanes);
    });
    if (pool.is(op::kMaxPool)) return result;
    const auto counted = [&](const Slide& axis, const Value& output) {
      return ToFloat(code.Typed(pool.get(attr::kCountPads)
                                    ? axis.TapsBefore(output, axis.in + axis.far_pad)
                                    : axis.TapsBefore(output, axis.in) - axis.TapsBefore(output, 0),
                                "i64"));
    };
    return result * (1.0 / Max(counted(y, run.at[2]) * counted(x, run.at[3]), 1.0));
  };
}

// One element, whatever the filter's shape.
Value GeneralConv(Code& code, const Run& run) {
  const Node& conv = *code.schedule.anchor;
  const Window window = WindowOf(conv);
  const Slide y(code, window[0]), x(code, window[1]);
  const Access& filter = code.schedule.anchor_loads[1];
  const Values& at = run.at;
  const Value depth = code.Size(filter.view.shape[1]);
  const Value group = at[1] / code.Size(filter.view.shape[0] / conv.get(attr::kGroups));
  // `visit(tap, position)`, for the taps that take part.
  const auto for_each_tap = [&](const Slide& axis, const Value& output, const auto& visit) {
    code.For(axis.taps, [&](const Value& tap) {
      if (!conv.is(op::kConvTranspose)) return visit(tap, axis.At(output, tap));
      const Value spread = output - axis.At(0, tap);
      code.If(spread % axis.stride == 0, [&] { visit(tap, spread / axis.stride); });
    });
  };
  const Variable sum(code.Splat(0));
  for_each_tap(y, at[2], [&](const Value& r, const Value& row) {
    for_each_tap(x, at[3], [&](const Value& s, const Value& column) {
      const Tap tap{at[0], at[2], at[3], r, s, row, column, y.Inside(row) & x.Inside(column)};
      ReadUnderTap(code, tap, group * depth, depth, [&](const Value& c, const Value& value) {
        const Values weight =
            conv.is(op::kBatchedConv) ? Values{at[1], c, at[0], at[2]} : Values{at[1], c, r, s};
        sum.Set(MulAdd(value, code.Read(code.MemoryOf(filter, 1), {weight, 1}), *sum));
      });
    });
  });
  return *sum;
}

}  // namespace

void EmitElementwise(Code& code) {
  constexpr int64_t kItemSize = 8192, kTransposedWidth = 64, kAnchorWidth = 128;
  const Schedule& schedule = code.schedule;
  Shape shape = schedule.shape();
  const int last = shape.size() - 1, axis = schedule.axis;
  int second = schedule.second_axis;
  if (!schedule.anchor && axis != last - 1 && second != last - 1 && code.Flattens())
    shape[last] = shape[last] * std::exchange(shape[last - 1], 1);
  const bool transposes = second != axis && !schedule.anchor;
  for (int i = last; i >= 0 && second == axis; --i) {
    if (shape[i] != 1) second = i;
  }

  const int64_t width = std::min(RoundUp(shape[axis], code.lanes).constant().value_or(kItemSize),
                                 transposes        ? kTransposedWidth
                                 : schedule.anchor ? kAnchorWidth
                                                   : kItemSize);
  const int64_t height =
      transposes ? 2 * kItemSize / kTransposedWidth : std::max<int64_t>(kItemSize / width, 1);
  const Region region = TakeRegion(code, shape, axis, width, second, height);
  if (!schedule.anchor) return EmitTileLoop(code, schedule.body, region);
  const Given conv = [&](const Run& run, const Value&, const Value&) {
    return GeneralConv(code, run);
  };
  EmitTileLoop(code, schedule.body, region,
               schedule.anchor->has(kConvolves) ? conv : Pool(code, region, width));
}

}  // namespace detfuse::cpu
