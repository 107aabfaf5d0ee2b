// Fused RoIAlign and RoIPool, with vectors across channels. Boxes are visited down each map in
// turn.
//
// A channels-last fp32 map is read where it lies. Any other is never converted whole: a thread
// takes one vector of channels through all its boxes, and copies the rows that they reach into its
// own cache just before it needs them. If the boxes are few, it copies only what each one samples.
#include <cmath>

#include "codegen/cpu/emit.h"
#include "codegen/cpu/math.h"
#include "codegen/cpu/results.h"
#include "codegen/prebuilt.h"
#include "ops/roi_align.h"
#include "runtime/cpu/box_table.h"

namespace detfuse::cpu {
namespace {

class Pooler {
 public:
  explicit Pooler(Code& code) : code_(code) {
    Dim longest = 0;
    for (const RoiLevel& level : levels_) {
      const Shape& shape = MapOf(level).view.shape;
      longest = Max(longest, shape[2] + shape[3]);
      most_pixels_ = Max(most_pixels_, shape[2] * RoundUp(shape[3], code.lanes));
    }
    // Adaptive samples are at least half a pixel apart, and only neighbouring bins can overlap.
    const int64_t bins = int64_t{settings_.bins_y} + settings_.bins_x;
    const int for_pixel = MergesTerms(settings_.ratio, settings_.mode) ? 4 : 8;
    const Dim terms = settings_.ratio > 0 ? Dim(2 * settings_.ratio * bins)
                                          : longest * for_pixel + 8 * (bins + 4);
    record_words_ = terms * 2 + (kBoxFields + bins + 1);
  }

  void Emit() {
    constexpr int64_t kBoxes = 8, kTileFloats = 1 << 16, kMostChannels = 256;
    const Shape& shape = code_.schedule.shape();
    const Dim records = code_.allocator.scratch(shape[0] * record_words_),
              order = code_.allocator.scratch(shape[0]);
    Prepare(records, order);

    const bool in_place = code_.schedule.map().view.dtype == DType::kF32 && All(&Access::lanes);
    const int64_t bins = int64_t{settings_.bins_y} * settings_.bins_x, lanes = code_.lanes;
    const int64_t width =
        !in_place
            ? lanes
            : std::clamp(kTileFloats / bins / lanes * lanes, lanes,
                         std::clamp(RoundUp(shape[1], lanes).constant().value_or(kMostChannels),
                                    lanes, kMostChannels));
    const Chunk boxes = code_.TakeChunk(0, shape[0], kBoxes);
    channels_ = code_.TakeChunk(1, shape[1], width);
    const Value plane = code_.Scratch(in_place ? 0 : most_pixels_ * lanes);
    const Results results(code_, bins, width);
    code_.For(boxes.count, [&](const Value& i) {
      box_ = Word(code_.Pointer(code_.Size(order), "i32"), boxes.start + i);
      record_ = code_.Pointer(code_.Size(records), "i32") + box_ * code_.Size(record_words_);
      const Memory map = in_place ? LevelsMap() : CopyRows(plane);
      for (const Access& store : code_.schedule.body.stores) {
        if (in_place || store.second_lanes == 1) continue;
        const Value first = AddressOf(code_.MemoryOf(store, 1), {box_, channels_.start, 0, 0});
        code_.For(bins * lanes / kLineFloats,
                  [&](const Value& line) { Prefetch(first + line * kLineFloats); });
      }
      if (rotated()) {
        PoolRotated(map, width, results);
      } else {
        code_.If(
            averages() && !MergesTerms(settings_.ratio, settings_.mode)
                ? Word(record_, kRegular) != 0
                : false,
            [&] { PoolBins(map, 2 * settings_.ratio, results); },
            [&] { PoolBins(map, 0, results); });
      }
      const bool flat = !results.direct() && code_.Flattens();
      code_.For(flat ? 1 : settings_.bins_y, [&](const Value& y) {
        results.Flush(
            {{box_, channels_.start, y, 0}, channels_, {3, flat ? bins : settings_.bins_x}},
            y * settings_.bins_x);
      });
    });
  }

 private:
  const Access& MapOf(const RoiLevel& level) const {
    return code_.schedule.anchor_loads[level.operand];
  }
  bool All(int Access::* lanes) const {
    return std::ranges::all_of(levels_,
                               [&](const RoiLevel& level) { return MapOf(level).*lanes > 1; });
  }
  static Value Word(const Value& words, BoxField field) { return Word(words, int{field}); }
  static Value Word(const Value& words, const Value& index) {
    return Widen(Load(words + index), DType::kI32);
  }

  static Value Number(const Value& words, const Value& index) {
    return Cast("bitcast", Load(words + index), "float");
  }

  void Prepare(const Dim& records, const Dim& order) const {
    const Schedule& schedule = code_.schedule;
    for (const BoxList& list : BoxListsOf(*schedule.anchor)) {
      Shape all;
      for (const int i : {0, 1}) AppendView(all, schedule.anchor_loads[list.operand + i].view);
      all.insert(all.end(), {list.count, records + list.first * record_words_ * 4, record_words_,
                             schedule.map().view.shape[0], settings_.bins_y, settings_.bins_x,
                             settings_.ratio, settings_.aligned, static_cast<int>(settings_.mode),
                             static_cast<int>(settings_.method), BitsOf(settings_.angle_scale),
                             DropsNegativeAreas(*schedule.anchor),
                             Dim::Symbol(symbols::kInvalidBoxes), std::ssize(levels_)});
      for (const RoiLevel& level : levels_) {
        const Shape& shape = MapOf(level).view.shape;
        all.insert(all.end(),
                   {shape[2], shape[3], BitsOf(level.settings.scale), BitsOf(level.least_area)});
      }
      code_.Prepare("weigh_boxes", CeilDiv(list.count, kBoxesInItem), all);
    }
    code_.Prepare("order_boxes", 1, {schedule.shape()[0], records, record_words_, order});
  }

  Value OfLevel(const std::function<Dim(const View&)>& fact) {
    const Shape table = ListOf(levels_, [&](const RoiLevel& at) { return fact(MapOf(at).view); });
    return code_.Lookup(table, Word(record_, kLevel));
  }

  // The box's map, from its image and the work item's first channel on.
  Memory LevelsMap() {
    const DType type = code_.schedule.map().view.dtype;
    Memory map{code_.Pointer(OfLevel(&View::address), StoredAs(type)), type};
    for (int axis = 0; axis < 4; ++axis) {
      const bool contiguous =
          (axis == 1 && All(&Access::lanes)) || (axis == 3 && All(&Access::second_lanes));
      map.strides.push_back(
          contiguous ? 1 : OfLevel([&](const View& view) { return view.strides[axis]; }));
    }
    map.base =
        map.base + (Word(record_, kImage) * map.strides[0] + channels_.start * map.strides[1]);
    return map;
  }

  // The scratch header tells whose rows `plane` holds, and which.
  Memory CopyRows(const Value& plane) {
    const int lanes = code_.lanes;
    const Memory map = LevelsMap();
    const Value width = OfLevel([](const View& view) { return view.shape[3]; });
    const Value pitch = ((width + (lanes - 1)) & -lanes) * lanes;
    const auto copy = [&](const Value& y, const Value& left, const Value& right) {
      const Value row = plane + y * pitch;
      if (!All(&Access::second_lanes)) {
        return code_.For(left, right, 1, [&](const Value& x) {
          const Value vector = code_.Read(map, {{0, 0, y, x}, 1, code_.Mask(channels_.count)});
          Store(row + x * lanes, code_.Typed(vector, "float", lanes));
        });
      }
      code_.For(left & -lanes, right, lanes, [&](const Value& x) {
        const Values block = code_.ReadBlock(map, {0, 0, y, x}, channels_, {3, width - x});
        for (int l = 0; l < lanes; ++l) Store(row + (x + l) * lanes, block[l]);
      });
    };

    const Value top = Word(record_, kTop), height = Word(record_, kBottom) - top;
    const Value left = Word(record_, kLeft), right = Word(record_, kRight);
    const Value rows = rotated() ? height : Start(settings_.bins_y);
    const Value boxes = code_.Size(code_.schedule.shape()[0]);
    const Value pixels = OfLevel([](const View& view) { return view.shape[2] * view.shape[3]; });
    const Value alone = Min(rows, height) * (right - left + lanes) * 2 < pixels / Max(boxes, 1);
    const Value bottom = Select(alone, top, top + height), held = code_.header();
    const Values key = {channels_.start + 1, Word(record_, kImage), Word(record_, kLevel)};
    const Value from = held + key.size(), until = from + 1;
    Value continues = (Load(from) <= top) & (top <= Load(until));
    for (size_t i = 0; i < key.size(); ++i) {
      continues = continues & (Load(held + i) == key[i]);
      Store(held + i, key[i]);
    }
    const Value start = Select(continues, Load(until), top);
    Store(from, Select(continues, Load(from), top));
    Store(until, Max(start, bottom));
    // A box that is alone copies the rows of its terms, of which neighbours often name the same.
    code_.For(Select(alone, rows, bottom - start), [&](const Value& i) {
      const auto row = [&](int back) {
        return rotated() ? top + (i - back) : Index(Select(alone, Max(i - back, 0), 0));
      };
      const Value y = Select(alone, row(0), start + i);
      const Value repeats = alone & (i > 1) & ((y == row(1)) | (y == row(2)));
      code_.If(repeats == false,
               [&] { copy(y, Select(alone, left, 0), Select(alone, right, width)); });
    });
    return {plane, DType::kF32, {0, 1, pitch, lanes}};
  }

  bool upright() const { return settings_.method == roi::Method::kUpright; }
  bool rotated() const { return settings_.method == roi::Method::kRotated; }
  bool averages() const { return upright() && settings_.mode == roi::Mode::kAverage; }
  // Bins are numbered through the rows and then the columns.
  Value Start(const Value& bin) const { return Word(record_, bin + static_cast<int>(kBoxFields)); }
  Value Terms() const { return record_ + (kBoxFields + settings_.bins_y + settings_.bins_x + 1); }
  Value Index(const Value& term) const { return Word(Terms(), term * 2); }
  Value Weight(const Value& term) const { return Number(Terms(), term * 2 + 1); }

  // The sum over the terms of a row or column of bins. There are `count`, unless that is 0.
  Value Weigh(const Value& bin, int count, const std::function<Value(const Value&)>& read) {
    const Variable sum(code_.Splat(0));
    const auto add = [&](const Value& term, bool first) {
      const Value weight = Weight(term), value = read(Index(term));
      sum.Set(first ? weight * value : MulAdd(weight, value, *sum));
    };
    for (int i = 0; i < count; ++i) add(bin * count + i, i == 0);
    if (count == 0)
      code_.For(Start(bin), Start(bin + 1), 1, [&](const Value& term) { add(term, false); });
    return *sum;
  }

  // Each sample has two terms along each axis. One that is off the map has none, and counts as 0.
  Value Largest(const Value& row, const Value& column,
                const std::function<Value(const Value&, const Value&)>& read) {
    const auto whole = [&](const Value& bin, BoxField terms) {
      return (Start(bin + 1) - Start(bin) == Word(record_, terms)) & (Word(record_, terms) > 0);
    };
    const Variable best(
        Select(whole(row, kRowTerms) & whole(column, kColumnTerms), code_.Splat(-INFINITY), 0.0));
    code_.For(Start(row), Start(row + 1), 2, [&](const Value& i) {
      code_.For(Start(column), Start(column + 1), 2, [&](const Value& j) {
        Value sample;
        for (const int corner : {0, 1, 2, 3}) {
          const Value y = i + corner / 2, x = j + corner % 2,
                      term = Weight(y) * Weight(x) * read(Index(y), Index(x));
          sample = corner == 0                               ? term
                   : settings_.mode == roi::Mode::kMaxSample ? sample + term
                                                             : Max(sample, term);
        }
        best.Set(Max(*best, sample));
      });
    });
    return *best;
  }

  Value LargestPixel(const Value& row, const Value& column,
                     const std::function<Value(const Value&, const Value&)>& read) {
    const Value filled = (Start(row) < Start(row + 1)) & (Start(column) < Start(column + 1));
    const Variable best(Select(filled, code_.Splat(-roi::kLargestFloat), 0.0));
    code_.For(Start(row), Start(row + 1), 1, [&](const Value& i) {
      code_.For(Start(column), Start(column + 1), 1, [&](const Value& j) {
        const Value pixel = read(Index(i), Index(j));
        best.Set(Select(pixel > *best, pixel, *best));
      });
    });
    return *best;
  }

  void PoolBins(const Memory& map, int count, const Results& results) {
    code_.For(settings_.bins_y, [&](const Value& py) {
      code_.For(settings_.bins_x, [&](const Value& px) {
        code_.ForEachRun(channels_, [&](const Value& c, const Value& mask) {
          const Value column = px + settings_.bins_y;
          const auto read = [&](const Value& y, const Value& x) {
            return code_.Read(map, {{0, c, y, x}, 1, mask});
          };
          const auto along_row = [&](const Value& y) {
            return Weigh(column, count, std::bind_front(read, y));
          };
          results.Put({{box_, channels_.start + c, py, px}, 1, mask}, py * settings_.bins_x + px, c,
                      averages()  ? Weigh(py, count, along_row)
                      : upright() ? Largest(py, column, read)
                                  : LargestPixel(py, column, read));
        });
      });
    });
  }

  // `roi::SampleAt`, for a vector of positions on an axis that is not empty.
  struct Samples {
    Value inside, pixels[2], weights[2];
  };
  Samples SamplesAt(const Value& positions, int axis) {
    const Value length = OfLevel([&](const View& view) { return view.shape[axis]; });
    const Value last = Cast("trunc", length - 1, "i32");
    const Value inside = (positions >= -1.0) & (positions <= Cast("sitofp", length, "float"));
    const Value clamped = Select(inside & (positions > 0.0), positions, 0.0);
    const Value ends = clamped >= Cast("sitofp", last, "float");
    const Value low = Select(ends, last, Cast("fptosi", clamped, "i32"));
    const Value weight = Select(ends, 0.0, clamped - Cast("sitofp", low, "float"));
    return {inside, {low, Select(ends, last, low + 1)}, {1.0 - weight, weight}};
  }

  // Adds the samples of one row term and `count` column terms, at most a vector, to the sums of
  // their bins, which are `width` apart. Their pixels and weights are found in the vectors' lanes.
  void AddRotatedSamples(const Memory& map, const Value& row, const Value& column,
                         const Value& count, const Value& sums, int64_t width) {
    const int lanes = code_.lanes;
    const Value words =
        code_.Read({Terms() + 1, DType::kI32, {2}}, {{column}, 0, code_.Mask(count)});
    const Value v = Weight(row), u = Cast("bitcast", Cast("trunc", words, "i32"), "float");
    const Value sine = Number(record_, int{kSine}), cosine = Number(record_, int{kCosine});
    const Samples y = SamplesAt(v * cosine - u * sine + Number(record_, int{kCentreY}), 2);
    const Samples x = SamplesAt(v * sine + u * cosine + Number(record_, int{kCentreX}), 3);
    const auto spill = [&](const Value& vector) {
      Value array = code_.Array(vector.scalar, lanes);
      Store(array, vector);
      return array;
    };
    const Value inside = spill(Cast("zext", y.inside & x.inside, "i32"));
    const Values ys = ListOf(y.pixels, spill), xs = ListOf(x.pixels, spill);
    Values weights;
    for (const int corner : {0, 1, 2, 3})
      weights.push_back(spill(y.weights[corner / 2] * x.weights[corner % 2]));

    code_.For(count, [&](const Value& l) {
      code_.If(Word(inside, l) != 0, [&] {
        const auto word = [&](const Value& array) { return Word(array, l); };
        const Values rows = ListOf(ys, word), columns = ListOf(xs, word);
        const Values shares = ListOf(weights, [&](const Value& array) { return Load(array + l); });
        const Value bin = sums + Index(column + l) * width;
        code_.ForEachRun(channels_, [&](const Value& c, const Value& mask) {
          Value sample;
          for (const int corner : {0, 1, 2, 3}) {
            const Value pixel =
                code_.Read(map, {{0, c, rows[corner / 2], columns[corner % 2]}, 1, mask});
            sample = corner == 0 ? shares[0] * pixel : MulAdd(shares[corner], pixel, sample);
          }
          Store(bin + c, Load(bin + c, lanes) + sample);
        });
      });
    });
  }

  // A rotated box's weights are not separable, so a row of bins gathers its samples one by one.
  void PoolRotated(const Memory& map, int64_t width, const Results& results) {
    const int bins_y = settings_.bins_y, bins_x = settings_.bins_x;
    const Value sums = code_.Scratch(bins_x * width);
    const Value first = Start(bins_y), end = Start(bins_y + bins_x);
    code_.For(bins_y, [&](const Value& py) {
      code_.For(0, bins_x * width, code_.lanes,
                [&](const Value& i) { Store(sums + i, code_.Splat(0)); });
      code_.For(Start(py), Start(py + 1), 1, [&](const Value& row) {
        code_.For(first, end, code_.lanes, [&](const Value& column) {
          AddRotatedSamples(map, row, column, Min(end - column, code_.lanes), sums, width);
        });
      });
      code_.For(bins_x, [&](const Value& px) {
        code_.ForEachRun(channels_, [&](const Value& c, const Value& mask) {
          results.Put({{box_, channels_.start + c, py, px}, 1, mask}, py * bins_x + px, c,
                      Load(sums + (px * width + c), code_.lanes) * Number(record_, int{kShare}));
        });
      });
    });
  }

  Code& code_;
  const std::vector<RoiLevel> levels_ = LevelsOf(*code_.schedule.anchor);
  const roi::Settings settings_ = levels_[0].settings;
  Dim most_pixels_, record_words_;

  Chunk channels_;
  Value box_, record_;
};

}  // namespace

void EmitRoiAlign(Code& code) { Pooler(code).Emit(); }

}  // namespace detfuse::cpu
