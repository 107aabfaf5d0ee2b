// Conv as a matrix product. A thread copies what lies under the taps of a block of pixels into its
// own cache, and multiplies that by one panel of filters after another. The copy is the only part
// that knows of strides, padding, types, prologues and deformation. A block of a batched conv stays
// within one row, and takes that row's panels. Depth counts words, each of which is one float or a
// few integers.
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "codegen/cpu/byte_taps.h"
#include "codegen/cpu/emit.h"
#include "codegen/cpu/integer_filter.h"
#include "codegen/cpu/math.h"
#include "codegen/cpu/product.h"
#include "codegen/cpu/results.h"
#include "codegen/cpu/taps.h"
#include "runtime/cpu/filter.h"

namespace detfuse::cpu {
namespace {

constexpr int kPlaceSize = 4;  // A pixel's image, row and column, and its offset in the map.

class PackedConv {
 public:
  explicit PackedConv(Code& code) : code_(code) {
    constexpr int64_t kBlockFloats = 1 << 16, kFewestRows = 48, kMostRows = 192,
                      kSliceFloats = 1 << 15, kManyFilters = 1024, kLongDepth = 1024;
    const bool transposed = conv_.is(op::kConvTranspose);
    pixels_ = schedule_.shape()[0];
    for (const int i : {0, 1}) {
      const WindowAxis& axis = window_[i];
      axes_[i] = {*axis.taps.constant(), transposed ? axis.stride : 1, axis.dilation,
                  transposed ? axis.pad.Evaluate({}) : 0};
      pixels_ = pixels_ * CeilDiv(axis.out, axes_[i].phases);
    }
    if (batched_) pixels_ = window_[1].out;
    depth_ = CeilDiv(channels_ * axes_[0].MostTaps() * axes_[1].MostTaps(), ElementsIn(word_));
    const int64_t depth = depth_.constant().value_or(kLongDepth);
    tiling_ =
        ChooseTiling(code.cpu, pixels_, filters_.constant().value_or(kManyFilters),
                     std::clamp<int64_t>(kBlockFloats / depth, kFewestRows, kMostRows), word_);
    // One filter would fill one lane, so the lanes run along the depth.
    if (filters_ == 1 && !integer_ && !by_pixel_ && depth_.constant() &&
        depth >= 2 * int64_t{code.lanes} && depth <= kSliceFloats)
      tiling_.width = 1;
    panels_ = CeilDiv(filters_, tiling_.width);
    unroll_ = word_ == Word::kPairedBytes && depth % 2 == 1 ? 2 : std::gcd(depth, 4);
    // With no loop left, LLVM would move each row's products into its epilogue, and spill.
    if (depth == 4) unroll_ = 2;
    const int64_t slice = CountTiles(depth, CountTiles(depth * tiling_.width, kSliceFloats));
    slice_ = *RoundUp(slice, depth_.constant() ? unroll_ : kLineFloats).constant();
    if (const int64_t part = PartOfTap(); part > 0) {
      skips_padding_ = true;
      slice_ = part;
      unroll_ = std::gcd(part, 4);
    }
    pitch_ = Pitch(code.cpu, by_pixel_ ? tiling_.block : depth_.constant().value_or(slice_));
  }

  void Emit() {
    const Dim weights = integer_ ? PlaceIntegerFilter(code_, plan_, tiling_.width) : PlaceFilter();
    const Value panel = code_.TakeComponent(panels_), key = code_.item;
    for (const int i : {1, 0}) EnterPhase(i, code_.TakeComponent(axes_[i].phases));
    group_ = code_.TakeComponent(groups_);
    first_ = code_.TakeComponent(CeilDiv(pixels_, tiling_.block)) * tiling_.block;
    count_ = Min((batched_ ? slides_[1].out
                           : code_.Size(schedule_.shape()[0]) * slides_[0].out * slides_[1].out) -
                     first_,
                 tiling_.block);
    const Value matrix = batched_ ? code_.TakeComponent(matrices_) : 0;
    if (batched_) first_ = first_ + matrix * slides_[1].out;
    const Dim slices = depth_.constant() ? 1 : CeilDiv(depth_, slice_);
    const std::string_view element = integer_ ? "i32" : "float";
    if (!in_place_)
      left_ = code_.Scratch((by_pixel_ ? depth_ : slices * tiling_.block) * pitch_, element);
    if (plan_.offset) pixel_sums_ = code_.Scratch(tiling_.block + code_.lanes, "i32");
    if (integer_) bytes_.emplace(code_, word_, group_);
    places_ = code_.Scratch(kPlaceSize * tiling_.block, "i64");
    const Results results(code_, tiling_.block, tiling_.width);
    code_.If(count_ > 0, [&] {
      code_.Once(key, [&] {
        ForEachSegment([&](const Segment& segment) { Pack(segment); });
        // The rows that fill the last pass must be on the map too.
        code_.For(in_place_ ? count_ : tiling_.block, tiling_.block, 1, [&](const Value& slot) {
          Store(places_ + (slot * kPlaceSize + 3), Load(places_ + 3));
        });
        if (bytes_ && plan_.offset) SumPixels(*bytes_);
      });
      const Value set =
          batched_ ? group_ * code_.Size(matrices_) + matrix
                   : (group_ * axes_[0].phases + phases_[0]) * axes_[1].phases + phases_[1];
      const Value index = set * code_.Size(panels_) + panel;
      MultiplyBlock(results, code_.Pointer(code_.Size(weights), element), index, panel);
      Flush(results, panel);
    });
  }

 private:
  Dim CountPanels() const {
    return matrices_ * groups_ * axes_[0].phases * axes_[1].phases * panels_;
  }

  // With a large dilation most taps lie on padding, which adds nothing to finite weights. Returns a
  // slice of the depth that stays within one tap, so that it can be skipped, or else 0.
  int64_t PartOfTap() const {
    constexpr int64_t kLargeDilation = 4, kShortestPart = 32;
    const auto sparse = [](const WindowAxis& axis) {
      return axis.taps != 1 && axis.dilation >= kLargeDilation && axis.pad != 0;
    };
    const Node& filter = *conv_.operands[1];
    if (!conv_.is(op::kConv) || !filter.is(OpKind::kConstant) ||
        std::ranges::none_of(window_, sparse))
      return 0;
    const int64_t channels = filter.value.shape[1];
    int64_t part = std::min(channels, slice_);
    while (channels % part != 0) --part;
    const StatusOr<std::vector<float>> weights = ToVector<float>(filter.value);
    const auto finite = [](float weight) { return std::isfinite(weight); };
    return part >= kShortestPart && weights.ok() && std::ranges::all_of(*weights, finite) ? part
                                                                                          : 0;
  }

  // Whether any pixel of the pass from `slot` on has the map under the tap of this step.
  Value TouchesMap(const Value& slot, const Value& step) {
    const Value tap = step / code_.Size(channels_);
    Value touches = false;
    for (int i = 0; i < tiling_.rows; ++i) {
      const Value place = places_ + Min(slot + i, count_ - 1) * kPlaceSize;
      touches = touches | (slides_[0].Inside(slides_[0].At(Load(place + 1), tap / axes_[1].taps)) &
                           slides_[1].Inside(slides_[1].At(Load(place + 2), tap % axes_[1].taps)));
    }
    return touches;
  }

  // Whether each pixel's depth is already a row of words in the map.
  bool ReadsInPlace() const {
    const Access& map = schedule_.map();
    const auto plain = [](const WindowAxis& axis) {
      return axis.taps == 1 && axis.pad == 0 && axis.far_pad == 0;
    };
    if (conv_.is(op::kConvTranspose, op::kDeformConv) || !schedule_.prologue.nodes.empty() ||
        map.lanes == 1 || !std::ranges::all_of(window_, plain))
      return false;
    return map.view.dtype == DType::kF32 ||
           (map.view.dtype == DType::kU8 && ElementsIn(word_) == 4 &&
            channels_.IsKnownMultipleOf(4));
  }

  // Where a pixel's depth lies in the map.
  Value RowInPlace(const Value& slot) {
    Value row = code_.MemoryOf(schedule_.map(), 1).base + Load(places_ + (slot * kPlaceSize + 3));
    if (integer_) row.element = "i32";
    return row;
  }

  void SumPixels(const ByteTaps& bytes) {
    code_.For(0, count_, by_pixel_ ? code_.lanes : 1, [&](const Value& slot) {
      Store(pixel_sums_ + slot, by_pixel_
                                    ? bytes.SumColumns(Left(slot, 0), pitch_)
                                    : bytes.SumRow(in_place_ ? RowInPlace(slot) : Left(slot, 0)));
    });
  }

  // Where a step of a pixel's depth lies in the copy. If only a call can tell the depth, each slice
  // has rows of its own, so that their pitch is still a constant.
  Value Left(const Value& slot, const Value& step) const {
    if (by_pixel_) return left_ + (step * pitch_ + slot);
    if (depth_.constant()) return left_ + (slot * pitch_ + step);
    return left_ + ((step / slice_ * tiling_.block + slot) * pitch_ + step % slice_);
  }

  Dim PlaceFilter() const {
    const Dim panels = CountPanels(), floats = panels * depth_ * tiling_.width;
    const View& view = schedule_.anchor_loads[1].view;
    const auto arguments = [&](const Dim& from, const Shape& strides, const Dim& to) {
      Shape all = {from, static_cast<int>(view.dtype)};
      all.insert(all.end(), strides.begin(), strides.end());
      all.insert(all.end(), {to, tiling_.width, panels_, filters_, channels_});
      for (const int i : {0, 1}) {
        // The matrices of a batch are packed apart, as phases of one tap are.
        const FilterAxis& axis = axes_[i];
        const Dim& taps = view.shape[2 + i];
        all.insert(all.end(), {taps, batched_ ? taps : axis.phases, axis.dilation, axis.pad});
      }
      return all;
    };
    if (const Node& filter = *conv_.operands[1]; filter.is(OpKind::kConstant)) {
      const Shape all = arguments(reinterpret_cast<int64_t>(filter.value.data),
                                  ToShape(filter.value.strides), Dim::Symbol("to"));
      return code_.allocator.constants(
          conv_, Cat("packed ", tiling_.width), *floats.constant(),
          [all, panels, keeps = filter.value.owner](std::byte* to, int threads) {
            const Ints values = Evaluate(all, {{"to", reinterpret_cast<int64_t>(to)}});
            ParallelFor(*panels.constant(), threads,
                        [&](int64_t i) { PackFilter(values.data(), i, nullptr); });
          });
    }
    const Dim packed = code_.allocator.scratch(floats);
    code_.Prepare("pack_filter", panels, arguments(view.address(), view.strides, packed));
    return packed;
  }

  void EnterPhase(int i, const Value& phase) {
    phases_[i] = phase;
    if (!conv_.is(op::kConvTranspose)) return;
    const auto of_phase = [&](int64_t PhaseAxis::* field) {
      Shape table;
      for (int64_t p = 0; p < axes_[i].phases; ++p) table.emplace_back(axes_[i].Phase(p).*field);
      return code_.Lookup(table, phase);
    };
    Slide& slide = slides_[i];
    slide.out = (slide.out - phase + slide.stride - 1) / slide.stride;
    slide.stride = 1;
    slide.taps = of_phase(&PhaseAxis::taps);
    slide.pad = of_phase(&PhaseAxis::pad);
    slide.dilation = of_phase(&PhaseAxis::dilation);
  }

  void ForEachSegment(const std::function<void(const Segment&)>& visit) {
    cpu::ForEachSegment(code_, first_, count_, slides_[0].out, slides_[1].out, visit);
  }

  // The result's coordinate along axis `2 + i`.
  Value Placed(int i, const Value& output) const { return output * axes_[i].phases + phases_[i]; }

  // `visit(tap, step)` for each, where `step` is the depth of its first channel.
  void ForEachTap(const Segment& segment, const Value& x,
                  const std::function<void(const Tap&, const Value&)>& visit) {
    const int64_t columns = axes_[1].MostTaps();
    code_.For(axes_[0].MostTaps(), [&](const Value& r) {
      code_.For(columns, [&](const Value& s) {
        const Value row = slides_[0].At(segment.y, r);
        const Value exists =
            conv_.is(op::kConvTranspose) ? (r < slides_[0].taps) & (s < slides_[1].taps) : true;
        visit({segment.n, segment.y, x, r, s, row, slides_[1].At(x, s),
               exists & slides_[0].Inside(row)},
              (r * columns + s) * code_.Size(channels_));
      });
    });
  }

  // Each vector may spill over into what is written next.
  void Pack(const Segment& segment) {
    const Slide& x = slides_[1];
    const Value channels = code_.Size(channels_), first_channel = group_ * channels;
    code_.For(segment.count, [&](const Value& i) {
      const Values place = {segment.n, Placed(0, segment.y), Placed(1, segment.x + i)};
      const Value to = places_ + (segment.slot + i) * kPlaceSize;
      for (int j = 0; j < 3; ++j) Store(to + j, place[j]);
      if (in_place_) {
        const Values strides = code_.MemoryOf(schedule_.map(), 1).strides;
        Store(to + 3, segment.n * strides[0] + first_channel +
                          slides_[0].At(segment.y, 0) * strides[2] +
                          x.At(segment.x + i, 0) * strides[3]);
      }
      if (by_pixel_ || in_place_ || integer_) return;
      ForEachTap(segment, segment.x + i, [&](Tap tap, const Value& step) {
        tap.inside = tap.inside & x.Inside(tap.column);
        ReadUnderTap(code_, tap, first_channel, channels, [&](const Value& c, const Value& vector) {
          Store(Left(segment.slot + i, step + c), vector);
        });
      });
    });
    if (bytes_ && by_pixel_) return bytes_->CopyByPixel(segment, left_, pitch_);
    if (bytes_ && !in_place_) return bytes_->CopyByChannel(segment, left_, pitch_);
    if (!by_pixel_) return;
    ForEachTap(segment, segment.x, [&](const Tap& tap, const Value& step) {
      // A few channels share the work of finding which pixels are inside.
      const int64_t together = channels.known.value_or(kMaxExtent) <= 4 ? *channels.known : 1;
      code_.For(0, channels, together, [&](const Value& first) {
        code_.ForEachRun({3, segment.count}, [&](const Value& i, const Value& mask) {
          const Value column = tap.column + i * x.stride;
          const Value wanted = mask & x.Inside(column + code_.Iota("i64", code_.lanes) * x.stride);
          for (int64_t c = 0; c < together; ++c) {
            const Run run{{tap.n, first_channel + first + c, tap.row, column}, 3, wanted, x.stride};
            Store(Left(segment.slot + i, step + first + c), ReadMap(code_, run, tap.inside));
          }
        });
      });
    });
  }

  // What a pass should fetch: the memory of its epilogue and, for a 1x1 conv, its pixels in the
  // next block. Pixels are taken to follow one another from row to row.
  std::vector<Stream> Upcoming(const Value& panel, const Value& slot, const Value& step) {
    constexpr size_t kMaxAccesses = 3;
    const Value place = places_ + slot * kPlaceSize;
    const Values pixel = {Load(place), 0, Load(place + 1), Load(place + 2)};
    std::vector<Stream> streams;
    const auto add = [&](const Access& access, const Values& at, int64_t channels) {
      const Memory memory = code_.MemoryOf(access, 1);
      const Value first = AddressOf(memory, at);
      const int64_t line = kLineFloats * 4 / SizeOf(access.view.dtype);
      if (access.second_lanes > 1) return streams.push_back({first, memory.strides[1], channels});
      if (access.view.shape[1].constant().value_or(kMaxExtent) <= channels)
        return streams.push_back(
            {first, line, *CeilDiv(access.view.shape[1] * tiling_.rows, line).constant()});
      for (int64_t c = 0; c < channels; c += line)
        streams.push_back({first + c, memory.strides[3] * axes_[1].phases, tiling_.rows});
    };
    std::vector<Access> accesses = schedule_.body.stores;
    accesses.insert(accesses.end(), schedule_.body.loads.begin(), schedule_.body.loads.end());
    std::erase_if(accesses, [](const Access& access) {
      return access.sampler || access.view.defaults.strides[3] == 0 ||
             access.lanes * access.second_lanes == 1;
    });
    for (size_t i = 0; i < std::min(accesses.size(), kMaxAccesses) && slice_ == depth_; ++i)
      add(accesses[i], Moved(pixel, 1, group_ * code_.Size(filters_) + panel * tiling_.width),
          tiling_.width);
    if (conv_.is(op::kConv, op::kBatchedConv) &&
        axes_[0].taps * axes_[1].taps * groups_ * slides_[0].stride * slides_[1].stride == 1 &&
        schedule_.prologue.nodes.empty() && schedule_.load_lanes > 1) {
      // Each panel fetches its share.
      const Memory map = code_.MemoryOf(schedule_.map(), 1);
      const int64_t lines = CountTiles(
          by_pixel_ ? slice_ : CountTiles(slice_ * tiling_.rows, kLineFloats), tiling_.panels);
      const Value pitch = by_pixel_ ? map.strides[1] : kLineFloats;
      const Value first = AddressOf(
          map, Moved(Moved(pixel, 3, tiling_.block), 1, by_pixel_ ? step : step * tiling_.rows));
      streams.push_back({first + panel * lines * pitch, pitch, lines});
    }
    return streams;
  }

  // A deep product goes in slices, so that a slice of the panel stays in the cache.
  void MultiplyBlock(const Results& results, const Value& weights, const Value& index,
                     const Value& panel) {
    const Value whole = code_.Size(depth_);
    const int64_t row_pitch = by_pixel_ ? 1 : pitch_, depth_pitch = by_pixel_ ? pitch_ : 1;
    const bool even = whole.known && *whole.known % slice_ == 0;
    const Dim size = depth_ + plan_.ExtraRows(depth_.constant().value_or(0), tiling_.width);
    // An integer sum starts with what the zero point adds to it, negated.
    const Value origins = integer_ ? code_.Array("i32", tiling_.width) : code_.Zeros("float");
    const Value totals = weights + (index * code_.Size(size) + whole) * tiling_.width;
    for (int64_t k = 0; bytes_ && k < tiling_.width; k += code_.lanes)
      Store(origins + k, Load(totals + k, code_.lanes) * (bytes_->Zero() * -1));
    // With no depth, there are still zeros to finish.
    code_.For(0, code_.Size(Max(depth_, 1)), slice_, [&](const Value& step) {
      const Value depth = even ? slice_ : Min(whole - step, slice_),
                  start = index * code_.Size(size) + step;
      const Value next = (start + Select(step + depth == whole, code_.Size(size) - step, depth)) %
                         code_.Size(CountPanels() * Max(size, 1));
      code_.For((count_ + tiling_.rows - 1) / tiling_.rows, [&](const Value& pass) {
        const Value slot = pass * tiling_.rows;
        std::vector<Stream> streams = Upcoming(panel, slot, step);
        streams.push_back(ShareOfPanel(tiling_, weights + next * tiling_.width, slice_, pass));
        Factors factors{in_place_ ? Value() : Left(slot, step),
                        row_pitch,
                        depth_pitch,
                        weights + start * tiling_.width,
                        depth,
                        slice_,
                        unroll_,
                        streams,
                        whole.known.value_or(-1) % unroll_ != 0};
        if (skips_padding_) factors.depth = Select(TouchesMap(slot, step), depth, 0);
        for (int i = 0; in_place_ && i < tiling_.rows; ++i)
          factors.rows.push_back(RowInPlace(slot + i) + step);
        if (word_ == Word::kPairedBytes) {
          factors.strays = totals + (tiling_.width + 1);
          factors.stray_count =
              Select(step == 0, Cast("sext", Load(totals + tiling_.width), "i64"), 0);
        }
        Values sums = (tiling_.width == 1 ? MultiplyByVector : Multiply)(code_, tiling_, factors);
        const auto place = [&](size_t i) {
          return results.At(slot + i / tiling_.vectors, i % tiling_.vectors * code_.lanes);
        };
        for (size_t i = 0; i < sums.size() && (integer_ || !step.is(0)); ++i) {
          const int64_t column = i % tiling_.vectors * code_.lanes;
          Value earlier = place(i);
          earlier.element = origins.element;
          sums[i] = sums[i] +
                    Load(Select(step > 0, earlier, origins + (integer_ ? column : 0)), code_.lanes);
          if (!integer_) continue;
          Value sum = sums[i];
          if (plan_.offset) {
            sum = sum + Load(totals + (tiling_.width + column), code_.lanes) *
                            Load(pixel_sums_ + (slot + i / tiling_.vectors));
          }
          // Until it is whole, it waits in the tile as its bits.
          sums[i] = Select(step + depth == whole, ToFloat(sum), Cast("bitcast", sums[i], "float"));
        }
        code_.If(
            results.direct() ? step + depth == whole : false,
            [&] { Finish(results, panel, slot, sums); },
            [&] {
              for (size_t i = 0; i < sums.size(); ++i) Store(place(i), sums[i]);
            });
      });
    });
  }

  void Finish(const Results& results, const Value& panel, const Value& first_slot,
              const Values& sums) {
    for (int i = 0; i < tiling_.rows; ++i) {
      const Value slot = first_slot + i;
      code_.If(i == 0 ? true : slot < count_, [&] {
        const Value place = places_ + slot * kPlaceSize;
        const Values pixel = {Load(place), group_ * code_.Size(filters_), Load(place + 1),
                              Load(place + 2)};
        for (int j = 0; j < tiling_.vectors; ++j) {
          const Value k = panel * tiling_.width + j * code_.lanes;
          const int64_t in_last_panel =
              (filters_ - (panels_ - 1) * tiling_.width - j * code_.lanes).constant().value_or(0);
          const Value mask =
              in_last_panel >= code_.lanes ? true : code_.Mask(code_.Size(filters_) - k);
          code_.If(in_last_panel > 0 ? true : k < code_.Size(filters_), [&] {
            results.Put({Moved(pixel, 1, k), 1, mask}, slot, j * code_.lanes,
                        sums[i * tiling_.vectors + j]);
          });
        }
      });
    }
  }

  void Flush(const Results& results, const Value& panel) {
    if (results.direct()) return;
    const Chunk filters = code_.ChunkAt(1, filters_, tiling_.width, panel);
    const auto flush = [&](const Segment& segment) {
      const Values at = {segment.n, group_ * code_.Size(filters_) + filters.start,
                         Placed(0, segment.y), Placed(1, segment.x)};
      results.Flush({at, filters, {3, segment.count}, axes_[1].phases}, segment.slot);
    };
    if (batched_ || axes_[0].phases * axes_[1].phases > 1 || !code_.Flattens())
      return ForEachSegment(flush);
    cpu::ForEachSegment(code_, first_, count_, 1, slides_[0].out * slides_[1].out, flush);
  }

  Code& code_;
  const Schedule& schedule_ = code_.schedule;
  const Node& conv_ = *schedule_.anchor;
  const Window window_ = WindowOf(conv_);
  Slide slides_[2] = {{code_, window_[0]}, {code_, window_[1]}};  // Of the work item's phase.
  const int64_t groups_ = conv_.get(attr::kGroups);
  const bool batched_ = conv_.is(op::kBatchedConv), integer_ = conv_.is(op::kIntegerConv);
  const IntegerPlan plan_ = integer_ ? PlanIntegers(conv_, code_.cpu) : IntegerPlan{Word::kFloat};
  const Word word_ = plan_.word;
  const Shape& filter_ = conv_.operands[1]->type.shape;
  const Dim matrices_ = batched_ ? filter_[2] * filter_[3] : 1;
  const Dim channels_ = filter_[1];
  const Dim filters_ = schedule_.shape()[1] / groups_;  // These and the channels are of one group.
  // Whether the copy moves vectors of pixels, as suits an NCHW map, rather than of channels.
  const bool by_pixel_ = integer_
                             ? schedule_.map().lanes == 1
                             : schedule_.map().second_lanes > 1 &&
                                   schedule_.prologue.nodes.empty() && !conv_.is(op::kDeformConv);
  const bool in_place_ = ReadsInPlace();
  std::array<FilterAxis, 2> axes_;
  Dim pixels_, panels_, depth_;
  int64_t slice_, pitch_;
  int unroll_;
  bool skips_padding_ = false;
  Tiling tiling_;

  Value phases_[2], group_;
  Value first_, count_;  // Of the block's pixels.
  Value left_, places_;  // What lies under their taps, and their places.
  Value pixel_sums_;
  std::optional<ByteTaps> bytes_;
};

}  // namespace

void EmitPacked(Code& code) { PackedConv(code).Emit(); }

}  // namespace detfuse::cpu
