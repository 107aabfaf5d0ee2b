#include "codegen/cpu/row_conv.h"

#include <map>
#include <numeric>
#include <ranges>

#include "codegen/cpu/results.h"
#include "codegen/cpu/strip_filter.h"
#include "codegen/cpu/taps.h"

namespace detfuse::cpu {
namespace {

class RowConv {
 public:
  RowConv(Code& code, const Row& row) : code_(code), row_(row) {
    if (!row.to)
      results_.emplace(code, row.most_columns, filters_ < code.lanes ? filters_ : tiling_.width);
  }

  void Emit() {
    const Value weights = by_channel_ ? Value() : PlaceStripFilter(code_, tiling_);
    const Value count = row_.columns.end - row_.columns.first;
    code_.For(tiling_.panels, [&](const Value& panel) {
      filters_now_ = code_.ChunkAt(1, filters_, tiling_.width, panel);
      panel_ = panel;
      if (!by_channel_) weights_ = weights + panel * (taps_ * TapFloats(conv_, code_.cpu, tiling_));
      code_.For(phases_, [&](const Value& phase) {
        phase_ = phase;
        count_ = (count - phase + phases_ - 1) / phases_;
        ListTaps();
        code_.For(0, count_, pixels_, [&](const Value& x) { Cover(x); });
      });
      if (!results_) return;
      results_->Flush(
          {{row_.n, filters_now_.start, row_.y, row_.columns.first}, filters_now_, {3, count}}, 0);
    });
  }

 private:
  // What the first result of the phase reads under a tap, or under a row of a plain depthwise
  // conv's taps.
  struct Entry {
    Value row, column, r, s, address;
  };
  static constexpr int kEntryWords = 5;
  static constexpr int64_t kMostFetched = 2;  // Of the rows or columns in a stride.

  void ListTaps() {
    entries_ = code_.Scratch(kEntryWords * taps_ / span_, "i64");
    const Variable count(code_.Typed(0, "i64"));
    // `visit(tap, position)`, for the taps that take part.
    const auto for_each_tap = [&](const Slide& axis, const Value& taps, const Value& result,
                                  const std::function<void(const Value&, const Value&)>& visit) {
      code_.For(taps, [&](const Value& tap) {
        if (!transposed_) return visit(tap, axis.At(result, tap));
        const Value spread = result - axis.At(0, tap);
        code_.If(spread % axis.stride == 0, [&] { visit(tap, spread / axis.stride); });
      });
    };
    const Value first = row_.columns.first + phase_;
    for_each_tap(y_, y_.taps, row_.y, [&](const Value& r, const Value& row) {
      for_each_tap(x_, x_.taps / span_, first, [&](const Value& s, const Value& column) {
        // A map that is read by its indices may be a prologue's, which is nowhere in memory.
        const Value pixel = checked() ? code_.Typed(0, "i64")
                                      : Cast("ptrtoint",
                                             row_.from ? row_.from->Padded(row, column)
                                                       : AddressOf(Map(), {row_.n, 0, row, column}),
                                             "i64");
        const Values words = {row, column, r, s, pixel};
        for (int i = 0; i < kEntryWords; ++i)
          Store(entries_ + (*count * kEntryWords + i), words[i]);
        count.Set(*count + 1);
      });
    });
    entry_count_ = transposed_ ? *count : taps_ / span_;
  }

  void ForEachEntry(const std::function<void(const Entry&)>& visit) {
    const auto one = [&](const Value& i) {
      const auto word = [&](int j) { return Load(entries_ + (i * kEntryWords + j)); };
      visit({word(0), word(1), span_ > 1 ? i : word(2), word(3), word(4)});
    };
    // Unrolled, each load walks one row, which the CPU's prefetcher can follow. With a dilation
    // the pixels share few loads, and there are too many.
    constexpr int kMostUnrolled = 3;
    if (span_ > 1 && *entry_count_.known <= kMostUnrolled && x_.dilation.is(1)) {
      for (int i = 0; i < *entry_count_.known; ++i) one(i);
      return;
    }
    code_.For(entry_count_, one);
  }

  Memory Map() { return code_.MemoryOf(code_.schedule.map(), 1); }
  // Whether a depthwise conv reads the map itself, and so must mind its edges.
  bool checked() const { return by_channel_ && !row_.from; }

  // Where the pass from `x` on starts, in each row of the map that is new to the next row of
  // results.
  Values Upcoming(const Value& x) {
    if (!row_.fetches) return {};
    const Value first = row_.columns.first + x * phases_;
    const Value end = Reach(conv_, y_, {row_.y + 1, row_.y + 2}).end;
    const Value column = Reach(conv_, x_, {first, first + 1}).end - step_;
    Values rows;
    for (int i = 1; i <= std::min({transposed_ ? 1 : y_.stride, *y_.taps.known, kMostFetched}); ++i)
      rows.push_back(AddressOf(Map(), {row_.n, 0, end - i, column}));
    return rows;
  }

  // A tap's share of those, which its products fetch as they go.
  Stream ShareOfTap(const Value& upcoming, const Value& tap) {
    if (planar_)
      return {upcoming + tap * CountTiles(pixels_ * step_, taps_), Map().strides[1], channels_};
    const int64_t floats = pixels_ * std::min(step_, kMostFetched) * channels_,
                  each = CountTiles(floats, tiling_.panels * taps_);
    return {upcoming + (panel_ * taps_ + tap) * each, kLineFloats, CountTiles(each, kLineFloats)};
  }

  // A whole pass where that fits, and else shorter ones that check each pixel.
  void Cover(const Value& x) {
    constexpr int kBusySums = 8;  // Fewer would wait for one another.
    const int few = checked()     ? pixels_
                    : by_channel_ ? std::min(kOvershoot + 1, pixels_)
                                  : std::min<int>(CountTiles(kBusySums, tiling_.vectors), pixels_);
    Value whole = x + pixels_ <= count_;
    if (checked()) {
      const Value first = row_.columns.first + phase_ + x * phases_;
      const Range rows = Reach(conv_, y_, {row_.y, row_.y + 1}),
                  columns = Reach(conv_, x_, {first, first + (pixels_ - 1) * phases_ + 1});
      whole = whole & (rows.first >= 0) & (rows.end <= y_.in) & (columns.first >= 0) &
              (columns.end <= x_.in);
    }
    code_.If(
        whole, [&] { Pass(x, pixels_, true); },
        [&] {
          code_.For(x, Min(x + pixels_, count_), few,
                    [&](const Value& at) { Pass(at, few, false, Min(x + pixels_, count_)); });
        });
  }

  void Pass(const Value& x, int pixels, bool whole, const Value& end = 0) {
    const auto for_each_pixel = [&](const std::function<void(int)>& visit) {
      for (int i = 0; i < pixels; ++i)
        code_.If(whole || i == 0 ? true : x + i < end, [&] { visit(i); });
    };
    if (by_channel_) {
      return code_.ForEachRun(filters_now_, [&](const Value& k, const Value& mask) {
        const Values sums = SumByChannel(x, pixels, whole, filters_now_.start + k, mask);
        for_each_pixel([&](int i) { Put(x + i, k, mask, sums[i]); });
      });
    }
    const std::vector<Values> sums = JoinLanes(SumDensely(x, pixels, whole), tiling_);
    for_each_pixel([&](int i) {
      for (int j = 0; j < std::ssize(sums[i]); ++j) {
        const int64_t k = j * code_.lanes,
                      in_last_panel = filters_ - (tiling_.panels - 1) * tiling_.width - k;
        const Value left = filters_now_.count - k;
        code_.If(in_last_panel > 0 ? true : left > 0, [&] {
          Put(x + i, k,
              in_last_panel >= code_.lanes || in_last_panel == 0 ? true : code_.Mask(left),
              sums[i][j]);
        });
      }
    });
  }

  Values SumDensely(const Value& x, int pixels, bool whole) {
    constexpr int64_t kFewSteps = 3;
    Tiling tiling = tiling_;
    tiling.rows = pixels;
    tiling.width = int64_t{tiling.vectors} * code_.lanes;
    const int count = pixels * tiling.vectors;
    const int64_t steps = channels_ / tiling.together;
    const Value pitch = (row_.from ? row_.from->pixel_pitch : Map().strides[3]) * step_;
    const Values upcoming = whole ? Upcoming(x) : Values();
    // LLVM moves the loads of unrolled steps far ahead, and spills unless registers abound.
    const int64_t unroll = 2 * count > code_.cpu.registers ? 1
                           : steps <= kFewSteps            ? steps
                                                           : std::gcd(steps, 2);
    Factors factors{.depth_pitch = (planar_ ? row_.from->channel_pitch : 1) * tiling.together,
                    .depth = steps,
                    .most_depth = steps,
                    .unroll = static_cast<int>(unroll),
                    .sums = Variables(count, code_.Splat(0))};
    ForEachEntry([&](const Entry& entry) {
      const Value tap = entry.r * x_.taps + entry.s,
                  map = code_.Pointer(entry.address, "float") + x * pitch;
      factors.panel = weights_ + tap * TapFloats(conv_, code_.cpu, tiling);
      factors.streams = ListOf(upcoming, [&](const Value& row) { return ShareOfTap(row, tap); });
      factors.rows = ListOf(std::views::iota(0, pixels), [&](int i) {
        return map + (whole ? i : Min(count_ - 1 - x, i)) * pitch;
      });
      Multiply(code_, tiling, factors);
    });
    return ListOf(factors.sums, &Variable::operator*);
  }

  // Neighbouring pixels share each load of the map and of the filter.
  Values SumByChannel(const Value& x, int pixels, bool whole, const Value& c, const Value& mask) {
    const Memory filter = code_.MemoryOf(code_.schedule.anchor_loads[1], 0);
    const std::vector<Variable> sums = Variables(pixels, code_.Splat(0));
    for (const Value& first : Upcoming(x)) {
      for (int i = 0; i < pixels * std::min(step_, kMostFetched); ++i)
        Prefetch(first + c + i * Map().strides[3]);
    }
    ForEachEntry([&](const Entry& entry) {
      // The pixels and weights that read each column, by its distance from the first.
      std::map<int64_t, std::vector<std::pair<int, Value>>> readers;
      for (int s = 0; s < span_; ++s) {
        const Value weight =
            code_.Read(filter, {{c, 0, entry.r, span_ > 1 ? s : entry.s}, 0, mask});
        for (int i = 0; i < pixels; ++i)
          readers[i * step_ + s * *x_.dilation.known].emplace_back(i, weight);
      }
      const auto read = [&](int64_t distance) {
        if (row_.from) {
          const int64_t pitch = row_.from->pixel_pitch;
          return Load(
              code_.Pointer(entry.address, "float") + (x * (step_ * pitch) + c) + distance * pitch,
              code_.lanes);
        }
        const Value column = entry.column + x * step_ + distance;
        return ReadMap(code_, {{row_.n, c, entry.row, column}, 1, mask},
                       whole ? true : y_.Inside(entry.row) & (column >= 0) & (column < x_.in));
      };
      for (const auto& [distance, products] : readers) {
        const Value value = read(distance);
        for (const auto& [i, weight] : products) sums[i].Set(MulAdd(value, weight, *sums[i]));
      }
    });
    return ListOf(sums, &Variable::operator*);
  }

  // For result `x` of the phase, and the filters from `k` of the panel on.
  void Put(const Value& x, const Value& k, const Value& mask, const Value& sum) {
    const Value slot = x * phases_ + phase_;
    const Run run{{row_.n, filters_now_.start + k, row_.y, row_.columns.first + slot}, 1, mask};
    if (results_) return results_->Put(run, slot, k, sum);
    Store(row_.to->At(run.at[2], run.at[3]) + run.at[1],
          code_.Typed(EmitSection(code_, code_.schedule.body, run, sum), "float", code_.lanes));
  }

  Code& code_;
  const Row& row_;
  const Node& conv_ = *code_.schedule.anchor;
  const Slide y_{code_, WindowOf(conv_)[0]}, x_{code_, WindowOf(conv_)[1]};
  const bool by_channel_ = IsByChannel(conv_), transposed_ = conv_.is(op::kConvTranspose);
  const int64_t filters_ = *conv_.type.shape[1].constant();
  const int64_t channels_ = *conv_.operands[1]->type.shape[1].constant();
  // The results of a phase are `phases_` columns apart, and what they read is `step_` apart.
  const int64_t phases_ = transposed_ ? x_.stride : 1, step_ = transposed_ ? 1 : x_.stride;
  const int64_t span_ = by_channel_ && !transposed_ ? *x_.taps.known : 1;  // The taps of an entry.
  const bool planar_ = row_.from != nullptr && row_.from->planar;
  const int64_t taps_ = *y_.taps.known * *x_.taps.known;
  const Tiling tiling_ = TilingOf(conv_, code_.cpu, planar_);
  const int pixels_ = tiling_.rows;
  std::optional<Results> results_;

  Chunk filters_now_;
  Value panel_, weights_, phase_, count_, entries_, entry_count_;
};

}  // namespace

Tiling TilingOf(const Node& conv, const Cpu& cpu, bool planar) {
  constexpr int64_t kMostPixels = 8, kMostChannels = 1024;
  if (!IsByChannel(conv)) return StripTiling(conv, cpu, planar);
  const int64_t columns = std::max<int64_t>(conv.type.shape[3].constant().value_or(kMostPixels), 1),
                channels = *conv.type.shape[1].constant(),
                width = std::min(CountTiles(channels, cpu.lanes) * cpu.lanes, kMostChannels);
  return {static_cast<int>(EvenTile(columns, kMostPixels, 1)), 1, width,
          CountTiles(channels, width)};
}

bool ReadsInPlace(const Schedule& schedule) {
  const Node& conv = *schedule.anchor;
  if (!schedule.prologue.nodes.empty()) return false;
  if (IsByChannel(conv)) return true;
  const auto stays_inside = [&](const WindowAxis& axis) {
    return axis.pad == 0 && axis.far_pad == 0 && !conv.is(op::kConvTranspose);
  };
  const Access& map = schedule.map();
  return std::ranges::all_of(WindowOf(conv), stays_inside) && map.view.dtype == DType::kF32 &&
         map.lanes > 1 && map.view.strides[3].constant();
}

void EmitRow(Code& code, const Row& row) { RowConv(code, row).Emit(); }

}  // namespace detfuse::cpu
