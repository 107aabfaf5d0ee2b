#include "codegen/cpu/pool.h"

#include <cmath>

#include "codegen/cpu/math.h"
#include "codegen/cpu/product.h"
#include "codegen/cpu/taps.h"

namespace detfuse::cpu {
namespace {

using Reader = std::function<Value(const Value&)>;

// How far a window's last tap lies from its first.
int64_t Reach(const WindowAxis& axis) { return (*axis.taps.constant() - 1) * axis.dilation; }

bool RunsAlongRows(const Node& pool, const View& map) {
  constexpr int64_t kMostStride = 4, kMostReach = 256;  // These bound the scratch memory.
  const WindowAxis x = WindowOf(pool)[1];
  return map.defaults.strides[3] == 1 && map.shape[3] != 1 && x.stride <= kMostStride &&
         Reach(x) <= kMostReach;
}

bool Averages(const Code& code) { return code.schedule.anchor->is(op::kAvgPool); }
Value Neutral(Code& code) { return code.Splat(Averages(code) ? 0 : -INFINITY); }

// Folds the taps from `first` to `end`. A whole window that is short takes no loop.
Value FoldTaps(Code& code, const Value& taps, const Value& first, const Value& end,
               const Reader& read) {
  constexpr int64_t kMostUnrolled = 5;
  const Variable result(Neutral(code));
  const auto add = [&](const Value& tap) {
    const Value value = read(tap), so_far = *result;
    // A NaN stays, since nothing is larger.
    result.Set(Averages(code)
                   ? so_far + value
                   : Select(value != value, value, Select(so_far < value, value, so_far)));
  };
  const auto unrolled = [&] {
    result.Set(read(0));
    for (int64_t tap = 1; tap < *taps.known; ++tap) add(tap);
  };
  code.If(taps.known <= kMostUnrolled ? end - first == taps : false, unrolled,
          [&] { code.For(first, end, 1, add); });
  return *result;
}

// Folds what lies on the map under one output's taps.
Value FoldWindow(Code& code, const Slide& axis, const Value& output, const Reader& read) {
  return FoldTaps(code, axis.taps, axis.TapsBefore(output, 0), axis.TapsBefore(output, axis.in),
                  [&](const Value& tap) { return read(axis.At(output, tap)); });
}

// Where windows share few columns, each is read from the map. Otherwise the columns that the
// region's row needs are first pooled downwards.
Given AcrossChannels(Code& code, const Region& region, int64_t width) {
  const Window window = WindowOf(*code.schedule.anchor);
  const Slide y(code, window[0]), x(code, window[1]);
  const auto down = [=, &code](const Run& run, const Value& column) {
    return FoldWindow(code, y, run.at[2], [&](const Value& row) {
      return ReadMap(code, {{run.at[0], run.at[1], row, column}, 1, run.mask});
    });
  };
  if (*x.taps.known <= x.stride + x.stride / 2) {
    return [=, &code](const Run& run, const Value&, const Value&) {
      return FoldWindow(code, x, run.at[3], std::bind_front(down, run));
    };
  }
  const Values& at = region.at;
  const int64_t pitch = Pitch(code.cpu, width);
  const Value columns = code.Scratch(window[1].in * pitch), left = Max(x.At(at[3], 0), 0);
  code.For(left, Min(x.At(at[3] + region.second.count - 1, x.taps - 1) + 1, x.in), 1,
           [&](const Value& column) {
             code.ForEachRun(region.first, [&](const Value& c, const Value& mask) {
               Store(columns + ((column - left) * pitch + c),
                     down({Moved(at, 1, c), 1, mask}, column));
             });
           });
  return [=, &code](const Run& run, const Value& c, const Value&) {
    return FoldWindow(code, x, run.at[3], [&](const Value& column) {
      return Load(columns + ((column - left) * pitch + c), code.lanes);
    });
  };
}

// Each of the region's rows is first pooled downwards, into a line that has its padding.
Given AlongRows(Code& code, const Region& region, int64_t width, int64_t height) {
  const Window window = WindowOf(*code.schedule.anchor);
  const Slide y(code, window[0]), x(code, window[1]);
  const int64_t pitch = Pitch(code.cpu, width * x.stride + Reach(window[1]));
  const Value lines = code.Scratch(pitch * height), left = x.At(region.at[3], 0);
  const Value length = (region.first.count - 1) * x.stride + (Reach(window[1]) + 1);
  const Value begin = Min(Max(0 - left, 0), length), end = Max(Min(x.in - left, length), begin);
  code.For(region.second.count, [&](const Value& j) {
    const Values at = Moved(region.at, region.second.axis, j);
    const Value line = lines + j * pitch;
    const auto pad = [&](const Value& i) { Store(line + i, Neutral(code)); };
    code.For(0, begin, code.lanes, pad);
    code.ForEachRun({3, end - begin}, [&](const Value& i, const Value& mask) {
      Store(line + (begin + i), FoldWindow(code, y, at[2], [&](const Value& row) {
              return ReadMap(code, {{at[0], at[1], row, left + begin + i}, 3, mask});
            }));
    });
    code.For(end, length, code.lanes, pad);
  });
  return [=, &code](const Run&, const Value& i, const Value& j) {
    return FoldTaps(code, x.taps, 0, x.taps, [&](const Value& tap) {
      const Value first = lines + (j * pitch + i * x.stride + tap * x.dilation);
      const Value all = Load(first, code.lanes * x.stride);
      return Shuffle(all, all, code.lanes, [&](int lane) { return lane * x.stride; });
    });
  };
}

}  // namespace

bool PoolNeedsVectors(const Node& pool, int) {
  return !RunsAlongRows(pool, DefaultView(pool.data()));
}

int SchedulePool(Schedule& schedule, const LaneLimits& limits) {
  Access& map = schedule.maps()[0];
  const auto by_channel = [](const Access& store) { return store.view.defaults.strides[1] == 1; };
  const bool rows = RunsAlongRows(*schedule.anchor, map.view);
  schedule.axis = rows ? 3 : 1;
  schedule.second_axis = rows && std::ranges::any_of(schedule.body.stores, by_channel) ? 1 : 3;
  schedule.load_lanes = ChooseAccessLanes(schedule, map, schedule.axis, limits.load, limits);
  return kMaxLanes;
}

Given Pool(Code& code, const Region& region, int64_t width, int64_t height) {
  Given fold = code.schedule.axis == 1 ? AcrossChannels(code, region, width)
                                       : AlongRows(code, region, width, height);
  if (!Averages(code)) return fold;
  return [fold, &code](const Run& run, const Value& i, const Value& j) {
    const Node& pool = *code.schedule.anchor;
    const auto counted = [&](int axis) {
      const Slide slide(code, WindowOf(pool)[axis - 2]);
      const Value output = run.at[axis] + (axis == run.axis ? code.Iota("i64", code.lanes) : 0);
      const Value count = pool.get(attr::kCountPads)
                              ? slide.TapsBefore(output, slide.in + slide.far_pad)
                              : slide.TapsBefore(output, slide.in) - slide.TapsBefore(output, 0);
      return ToFloat(Cast("trunc", code.Typed(count, "i64"), "i32"));
    };
    return fold(run, i, j) * (1.0 / Max(counted(2) * counted(3), 1.0));
  };
}

}  // namespace detfuse::cpu
