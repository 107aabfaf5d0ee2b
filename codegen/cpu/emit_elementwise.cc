#include "codegen/cpu/emit.h"
#include "codegen/cpu/items.h"
#include "codegen/cpu/pool.h"
#include "codegen/cpu/section.h"
#include "codegen/cpu/taps.h"
#include "ops/samplers.h"

namespace detfuse::cpu {
namespace {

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

// About how many operations each vector of results takes.
int64_t WorkOf(const Schedule& schedule) {
  const Section& body = schedule.body;
  const int64_t work = body.nodes.size() + body.loads.size() + body.stores.size();
  if (!schedule.anchor) return work;
  if (schedule.anchor->has(kConvolves)) return kItemWork;
  const Ints& window = schedule.anchor->get(attr::kKernel);
  return work + window[0] + window[1];
}

// Whether a resize or a pad moves the elements along the vectors.
bool Resamples(const Schedule& schedule) {
  return std::ranges::any_of(schedule.body.loads, [&](const Access& load) {
    return load.sampler && load.sampler->is(op::kResize, op::kPad) &&
           SampledAxes(*load.sampler)[schedule.axis].rule != sampling::Rule::kKeep;
  });
}

// The taps of each vector of columns are then found only once.
void WalkColumns(Code& code, const Region& region) {
  const Section& body = code.schedule.body;
  const int axis = region.first.axis;
  code.ForEachRun(region.first, [&](const Value& i, const Value& mask) {
    code.For(region.second.count, [&](const Value& j) {
      const Values at = Moved(Moved(region.at, axis, i), region.second.axis, j);
      for (const Access& store : body.stores)
        Prefetch(AddressOf(code.MemoryOf(store, axis), at) + 2 * kLineFloats);
      EmitSection(code, body, {at, axis, mask});
    });
  });
}

// Scalar code has too few lines in flight to keep memory busy.
void PrefetchRegion(Code& code, const Region& region) {
  constexpr int kStep = 4;
  const Section& body = code.schedule.body;
  const int axis = region.first.axis;
  code.For(0, region.second.count, kStep, [&](const Value& j) {
    const Values at = Moved(region.at, region.second.axis, j);
    code.For(region.first.count, [&](const Value& i) {
      for (const Access& load : body.loads) {
        if (!load.sampler) Prefetch(AddressOf(code.MemoryOf(load, axis), Moved(at, axis, i)));
      }
      for (const Access& store : body.stores)
        Prefetch(AddressOf(code.MemoryOf(store, axis), Moved(at, region.second.axis, i)));
    });
  });
}

}  // namespace

bool PrefersScalars(const Schedule& schedule) {
  constexpr int64_t kWorkToGather = 16, kFew = 4;
  const int axis = schedule.axis;
  const int64_t extent = schedule.shape()[axis].constant().value_or(INT64_MAX);
  if (schedule.anchor || schedule.second_axis != axis || extent > kFew || extent == 1) return false;
  const int64_t gathers = std::ranges::count_if(schedule.body.loads, [&](const Access& load) {
    return !load.sampler && load.view.defaults.strides[axis] != 0 &&
           load.view.defaults.strides[axis] != 1;
  });
  return (extent - 1) * WorkOf(schedule) < gathers * kWorkToGather;
}

void EmitElementwise(Code& code) {
  constexpr int64_t kBlock = 64, kAnchorWidth = 128, kTypicalRow = 256, kLeastRows = 8;
  const Schedule& schedule = code.schedule;
  Shape shape = schedule.shape();
  const int last = shape.size() - 1, axis = schedule.axis, second = schedule.second_axis;
  const bool flat = !schedule.anchor && axis != last - 1 && second != last - 1 && code.Flattens();
  if (flat) shape[last] = shape[last] * std::exchange(shape[last - 1], 1);
  const std::vector<int> axes = WideAxes(shape, second, axis);

  const int64_t vectors = std::max<int64_t>(kItemWork / WorkOf(schedule), 1);
  int64_t width = schedule.anchor ? kAnchorWidth : second != axis ? kBlock : vectors * code.lanes;
  const int64_t extent = shape[axis].constant().value_or(0);
  const bool downwards = !schedule.anchor && second == axis && Resamples(schedule);
  if (!axes.empty() && downwards) width = std::max<int64_t>(vectors / kLeastRows, 1) * code.lanes;
  if (!axes.empty() && extent == 0 && !(flat && axis == last)) width = std::min(width, kTypicalRow);
  if (extent > 0) width = EvenTile(extent, width, code.lanes);
  const Chunk along = code.TakeChunk(axis, shape[axis], width);
  const int64_t room = vectors * code.lanes / width, least = second != axis ? kBlock : 1;
  std::vector<Chunk> chunks = TakeChunks(code, shape, axes, room, least);
  if (chunks.empty()) chunks.push_back({{axis, 1}, 0});

  const Values start =
      Moved(Moved(Values(shape.size(), 0), axis, along.start), chunks[0].axis, chunks[0].start);
  ForEachIndex(code, start, std::span(chunks).subspan(1), [&](const Values& at) {
    const Region region{at, along, chunks[0]};
    if (downwards) return WalkColumns(code, region);
    if (code.lanes == 1 && !schedule.anchor) PrefetchRegion(code, region);
    if (!schedule.anchor) return EmitTileLoop(code, schedule.body, region);
    const Given conv = [&](const Run& run, const Value&, const Value&) {
      return GeneralConv(code, run);
    };
    EmitTileLoop(
        code, schedule.body, region,
        schedule.anchor->has(kConvolves) ? conv : Pool(code, region, width, std::max(room, least)));
  });
}

}  // namespace detfuse::cpu
