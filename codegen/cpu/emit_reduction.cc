// Reductions, softmax and group norm. Vectors run along a row or, where the rows lie side by side
// in memory, across them. The order of each sum follows from the shape alone.
#include <bit>
#include <cmath>

#include "codegen/cpu/items.h"
#include "codegen/cpu/math.h"
#include "codegen/cpu/reduction.h"
#include "codegen/cpu/section.h"
#include "ops/ops.h"

namespace detfuse::cpu {
namespace {

// 2^32 * exp(-x), for an x that is not negative. With that factor all that a softmax does not round
// to 0 is a normal float, and so fast to add.
Value ScaledDecay(const Value& x) {
  constexpr double kVanishes = 110;
  const auto [near, power] = Decay(Min(x, kVanishes), 32);
  return near * power;
}

Value Wide(const Value& x) { return Cast("fpext", x, "double"); }
Value Single(const Value& x) { return Cast("fptrunc", x, "float"); }

// How the rows lie, and how they are shared out.
struct Division {
  Division(const Schedule& schedule, const Allocator& allocator, int lanes)
      : extents(RowExtents(*schedule.anchor)) {
    constexpr int64_t kTypicalExtent = 256, kLeastWidth = 64, kMostWidth = 256, kMostPieces = 16;
    const Node& anchor = *schedule.anchor;
    const Shape& shape = anchor.data().type.shape;
    const int axis = schedule.axis;
    const bool norm = anchor.is(op::kGroupNorm), softmax = anchor.is(op::kSoftmax);
    const int64_t along = extents[axis].constant().value_or(0);
    side_by_side = along == 1 || (norm && axis == 1 && along > 0 && lanes % along == 0);
    const bool short_row = along > 0 && along < lanes && Product(extents) == along;
    shared_lanes = side_by_side || short_row ? std::bit_ceil<uint64_t>(along) : lanes;

    int64_t work = softmax ? 8 : norm ? 4 : 2;  // For one row, or one vector of them.
    bool one_line = axis != 0;                  // Whether an image's rows all lie along `axis`.
    for (int i = 0; i < std::ssize(shape); ++i) {
      rows.push_back(extents[i] == 1 ? shape[i] : norm && i == 1 ? anchor.get(attr::kGroups) : 1);
      one_line &= i == 0 || i == axis || rows[i] == 1;
      const int64_t extent = std::max<int64_t>(extents[i].constant().value_or(kTypicalExtent), 1);
      work = SaturatingMul(work, i == axis ? CountTiles(extent, lanes) : extent);
    }
    work = std::min<int64_t>(work, INT32_MAX);
    width = lanes;
    if (side_by_side) {
      const int64_t all = std::max<int64_t>(shape[axis].constant().value_or(kMostWidth), 1);
      if (one_line && !softmax && rows[0].constant().value_or(1) < kMostPieces)
        pieces = std::clamp<int64_t>(work * CountTiles(all, lanes) / kItemWork / 2, 1, kMostPieces);
      if (work <= kItemWork / kMostPieces) pieces = 1;
      const int64_t most = pieces > 1 ? kMostWidth : kItemWork / work * lanes;
      width = EvenTile(all, std::clamp(most, kLeastWidth, kMostWidth), lanes);
    }
    constexpr int64_t kWorkToFinish = 16;
    room = std::max<int64_t>(kItemWork / ((work + kWorkToFinish) * (width / lanes)), 1);
    if (pieces == 1) return;
    room = 1;
    pitch = RoundUp(shape[axis], lanes);
    partials = allocator.scratch(rows[0] * pitch * (pieces * kMostTerms * 2));
  }

  static constexpr int kMostTerms = 2;

  Shape extents, rows;  // Along each axis: of one row, and how many there are.
  bool side_by_side;
  int shared_lanes;  // By one row.
  int64_t width;     // The lanes of a work item's totals.
  int64_t room;      // Its rows along the other axes.

  int64_t pieces = 1;   // Of each row.
  Dim partials, pitch;  // For each image, piece and term, a line of totals.
};

class Rows {
 public:
  Rows(Code& code, const Division& division) : code_(code), division_(division) {
    const Shape& extents = division.extents;
    const int second = code.schedule.second_axis;
    const bool spreads = !anchor_.is(op::kReduce);
    for (const int axis : WideAxes(extents, spreads ? second : axis_, axis_))
      others_.push_back({{axis, code.Size(extents[axis])}, 0});
    span_ = {axis_, code.Size(extents[axis_])};
    if (others_.empty()) {
      others_.push_back({{axis_, 1}, 0});
    } else if (!spreads && !division.side_by_side && code.schedule.prologue.nodes.empty()) {
      // Lines that follow one another in memory are one, which fills the vectors of a small map.
      const Values strides = code.MemoryOf(code.schedule.map(), axis_).strides;
      Chunk& lines = others_[0];
      const Value joined = strides[lines.axis] == strides[axis_] * span_.count;
      span_.count = Select(joined, span_.count * lines.count, span_.count);
      lines.count = Select(joined, 1, lines.count);
    }
  }

  void EmitPartials() {
    const Value piece = TakePiece();
    ForEachRow([&](const Values& origin) { Fold(origin, Statistic(), Partials(origin, piece)); });
  }

  void Emit() {
    if (anchor_.is(op::kSoftmax)) return ForEachRow(std::bind_front(&Rows::Softmax, this));
    if (anchor_.is(op::kGroupNorm)) {
      if (division_.pieces > 1) TakePiece();
      return ForEachRow(std::bind_front(&Rows::Normalise, this));
    }
    const std::vector<Chunk> rows = TakeRows();
    const int64_t width = division_.width;
    const Value results = code_.Scratch(std::max<int64_t>(division_.room, code_.lanes) * width);
    ForEachIndex(code_, start_, std::span(rows).subspan(1), [&](const Values& outer) {
      const Values at = Moved(outer, rows[0].axis, rows[0].start);
      code_.For(rows[0].count, [&](const Value& j) {
        const Totals totals = Total(Moved(at, rows[0].axis, j), Statistic());
        ForEachVector([&](const Value& c, const Value&) {
          const Value total = Join(Vector(totals.At(0, c)), Statistic());
          const bool mean = anchor_.get(attr::kReduceMode) == ReduceMode::kMean;
          Keep(results + (j * width + c), mean ? total / Count() : total);
        });
      });
      EmitTileLoop(code_, code_.schedule.body,
                   {at, division_.side_by_side ? span_ : Span{axis_, 1}, rows[0]},
                   [&](const Run&, const Value& c, const Value& j) {
                     return Vector(results + (j * width + c));
                   });
    });
  }

 private:
  static constexpr int kBlock = 16;

  // What is folded over a row. `c` is the offset of its totals.
  struct Folding {
    std::function<Values(const Run&, const Value& x, const Value& c)> terms;
    int count;
    Value none;
    Value (*combine)(const Value&, const Value&);
    std::string_view total;  // The type in which blocks are combined.
  };

  struct Totals {
    Value first, pitch;
    Value At(int term, const Value& c) const { return first + (pitch * term + c); }
  };

  static Value Add(const Value& a, const Value& b) { return a + b; }
  Value Vector(const Value& pointer) const { return Load(pointer, code_.lanes); }
  void Keep(const Value& pointer, const Value& x) const {
    Store(pointer, code_.Typed(Single(x), "float", code_.lanes));
  }
  Value Count() { return Cast("sitofp", code_.Size(Product(division_.extents)), "double"); }

  Folding Extreme(double none, decltype(Folding::combine) combine) {
    return {[](const Run&, const Value& x, const Value&) { return Values{x}; }, 1,
            code_.Splat(none), combine, "float"};
  }

  // Of a reduce or a group norm.
  Folding Statistic() {
    const bool norm = anchor_.is(op::kGroupNorm);
    const ReduceMode mode = norm ? ReduceMode::kSum : anchor_.get(attr::kReduceMode);
    if (mode == ReduceMode::kMax) return Extreme(-INFINITY, Max);
    if (mode == ReduceMode::kMin) return Extreme(INFINITY, Min);
    const auto terms = [norm](const Run&, const Value& x, const Value&) {
      const Value wide = Wide(x);
      return norm ? Values{wide, wide * wide} : Values{wide};
    };
    return {terms, norm ? 2 : 1, code_.Typed(0, "double", code_.lanes), Add, "double"};
  }

  // Leaves the work item one piece of its rows.
  Value TakePiece() {
    Chunk& divided = others_.back();
    Value piece = code_.TakeComponent(division_.pieces);
    divided.start = divided.count * piece / division_.pieces;
    divided.count = divided.count * (piece + 1) / division_.pieces - divided.start;
    return piece;
  }

  // The work item's rows, numbered along each axis. There is at least one chunk.
  std::vector<Chunk> TakeRows() {
    const Shape& rows = division_.rows;
    const int second = anchor_.is(op::kReduce) ? code_.schedule.second_axis : axis_;
    std::vector<int> axes = WideAxes(rows, second, axis_);
    start_.assign(rows.size(), 0);
    if (division_.side_by_side) {
      const Chunk across =
          code_.TakeChunk(axis_, anchor_.data().type.shape[axis_], division_.width);
      start_[axis_] = across.start;
      span_ = across;
    } else if (rows[axis_] != 1) {
      axes.insert(axes.begin(), axis_);
    }
    if (axes.empty()) return {{{axis_, 1}, 0}};
    return TakeChunks(code_, rows, axes, division_.room, second == axis_ ? 1 : code_.lanes);
  }

  void ForEachRow(const std::function<void(const Values&)>& visit) {
    const std::vector<Chunk> rows = TakeRows();
    ForEachIndex(code_, start_, rows, [&](Values origin) {
      if (anchor_.is(op::kGroupNorm) && !(division_.side_by_side && axis_ == 1))
        origin[1] = origin[1] * code_.Size(division_.extents[1]);
      visit(origin);
    });
  }

  // Each vector of the work item's totals.
  void ForEachVector(const std::function<void(const Value&, const Value&)>& visit) {
    division_.side_by_side ? code_.ForEachRun(span_, visit) : visit(0, true);
  }

  // The whole vectors along a row, which need no mask, and then the rest.
  void Peel(const Span& span, const std::function<void(const Value&, const Span&)>& visit) {
    if (division_.side_by_side) return visit(0, span);
    const Value whole = span.count & -code_.lanes;
    if (!whole.is(0)) visit(0, {axis_, whole, true});
    if (const Value rest = span.count - whole; !rest.is(0)) visit(whole, {axis_, rest});
  }

  // The next block, since the CPU's own prefetcher does not follow the turns.
  void FetchAhead(const Values& at) {
    const Schedule& schedule = code_.schedule;
    if (!schedule.prologue.nodes.empty() || others_[0].count.known.value_or(INT64_MAX) <= kBlock)
      return;
    Prefetch(AddressOf(code_.MemoryOf(schedule.map(), axis_), Moved(at, others_[0].axis, kBlock)));
  }

  // A block is folded in registers. Across rows, its vectors take turns, so memory is read once.
  void Fold(const Values& origin, const Folding& folding, const Totals& totals) {
    const bool across = division_.side_by_side;
    const Chunk inner = across ? others_[0] : Chunk{span_, 0};
    const int64_t step = across ? kBlock : 2 * kBlock * code_.lanes;
    ForEachVector([&](const Value& c, const Value&) {
      for (int t = 0; t < folding.count; ++t)
        Store(totals.At(t, c), Cast("fpext", folding.none, folding.total));
    });
    const auto fold_block = [&](const Values& at, const Value& count, const Value& c,
                                const Value& mask) {
      const std::vector<Variable> block = Variables(folding.count, folding.none);
      const auto add = [&](const Value& i, const Value& wanted) {
        const Run run{Moved(at, inner.axis, i), axis_, wanted};
        const Values terms = folding.terms(run, ReadMap(code_, run), c);
        for (int t = 0; t < folding.count; ++t) {
          block[t].Set(folding.combine(*block[t],
                                       across ? terms[t] : Select(wanted, terms[t], folding.none)));
        }
      };
      if (across) {
        code_.For(count, [&](const Value& i) {
          FetchAhead(Moved(at, inner.axis, i));
          add(i, mask);
        });
      } else {
        Peel({axis_, count}, [&](const Value& first, const Span& part) {
          code_.ForEachRun(part,
                           [&](const Value& i, const Value& wanted) { add(first + i, wanted); });
        });
      }
      for (int t = 0; t < folding.count; ++t) {
        const Value total = totals.At(t, c);
        Store(total, folding.combine(Vector(total), Cast("fpext", *block[t], folding.total)));
      }
    };
    ForEachIndex(code_, origin, std::span(others_).subspan(across), [&](const Values& line) {
      code_.For(0, inner.count, step, [&](const Value& first) {
        const Values at = Moved(line, inner.axis, inner.start + first);
        const Value count = Min(inner.count - first, step);
        ForEachVector([&](const Value& c, const Value& mask) {
          fold_block(Moved(at, axis_, c), count, c, mask);
        });
      });
    });
  }

  Totals Partials(const Values& origin, const Value& piece) {
    const Value pitch = code_.Size(division_.pitch);
    const Value line = (origin[0] * division_.pieces + piece) * Division::kMostTerms;
    return {code_.Pointer(code_.Size(division_.partials), Statistic().total) +
                (line * pitch + origin[axis_]),
            pitch};
  }

  // Of whole rows.
  Totals Total(const Values& origin, const Folding& folding) {
    const Totals totals{code_.Array(folding.total, folding.count * division_.width),
                        division_.width};
    if (division_.pieces == 1) {
      Fold(origin, folding, totals);
      return totals;
    }
    ForEachVector([&](const Value& c, const Value&) {
      for (int t = 0; t < folding.count; ++t) {
        const Variable total(folding.none);
        code_.For(division_.pieces, [&](const Value& piece) {
          total.Set(folding.combine(*total, Vector(Partials(origin, piece).At(t, c))));
        });
        Store(totals.At(t, c), *total);
      }
    });
    return totals;
  }

  // A row's total, in each of its lanes or as a scalar.
  Value Join(Value total, const Folding& folding) const {
    if (folding.combine == Add && division_.shared_lanes == code_.lanes)
      return Reduce("fadd", total);
    for (int apart = 1; apart < division_.shared_lanes; apart *= 2) {
      total = folding.combine(total,
                              Shuffle(total, total, code_.lanes, [&](int l) { return l ^ apart; }));
    }
    return total;
  }

  // Hands each run of the rows to the epilogue.
  void Spread(const Values& origin, const std::function<Value(const Run&, const Value&)>& result) {
    const Chunk& inner = others_[0];
    const Given given = [&](const Run& run, const Value& c, const Value&) {
      return result(run, division_.side_by_side ? c : 0);
    };
    ForEachIndex(code_, origin, std::span(others_).subspan(1), [&](const Values& line) {
      Peel(span_, [&](const Value& first, const Span& part) {
        const Values at = Moved(Moved(line, inner.axis, inner.start), axis_, first);
        EmitTileLoop(code_, code_.schedule.body, {at, part, inner}, given);
      });
    });
  }

  void Normalise(const Values& origin) {
    const Value centres = code_.Scratch(division_.width), scales = code_.Scratch(division_.width);
    const auto measure = [&] {
      const Folding sums = Statistic();
      const Totals totals = Total(origin, sums);
      ForEachVector([&](const Value& c, const Value&) {
        const Value mean = Join(Vector(totals.At(0, c)), sums) / Count();
        const Value variance =
            Max(Join(Vector(totals.At(1, c)), sums) / Count() - mean * mean, 0.0);
        Keep(centres + c, mean);
        Keep(scales + c, 1.0 / Intrinsic("sqrt", variance + anchor_.get(attr::kEpsilon)));
      });
    };
    if (division_.pieces == 1) {
      measure();
    } else {
      code_.Once(origin[0] * code_.Size(division_.pitch) + origin[axis_], measure);
    }
    Spread(origin, [&](const Run& run, const Value& c) {
      return (ReadMap(code_, run) - Vector(centres + c)) * Vector(scales + c);
    });
  }

  void Softmax(const Values& origin) {
    constexpr int64_t kMostKept = 1 << 16, kMostInFloat = 32;
    // A NaN need not win, since it reaches the sum.
    const Folding extreme =
        Extreme(-INFINITY, [](const Value& a, const Value& b) { return Select(a < b, b, a); });
    const Value largest = Total(origin, extreme).first;
    ForEachVector([&](const Value& c, const Value&) {
      Store(largest + c, Join(Vector(largest + c), extreme));
    });
    const auto decay = [&](const Value& x, const Value& c) {
      return ScaledDecay(Vector(largest + c) - x);
    };

    // The exponentials wait in the thread's cache, unless they would outgrow it.
    Shape lines = division_.extents;
    const Dim pitch = division_.side_by_side ? division_.width : RoundUp(lines[axis_], code_.lanes);
    lines[axis_] = 1;
    const Dim floats = Product(lines) * pitch;
    const Value kept = code_.Scratch(Min(floats, kMostKept)),
                fits = code_.Size(floats) <= kMostKept;
    const auto slot = [&](const Run& run) {
      Value line = 0;
      for (int i = 0; i < std::ssize(lines); ++i) {
        if (lines[i] != 1) line = line * code_.Size(lines[i]) + run.at[i];
      }
      return kept + (line * code_.Size(pitch) + (run.at[axis_] - origin[axis_]));
    };

    const auto terms = [&](const Run& run, const Value& x, const Value& c) {
      const Value term = decay(x, c);
      code_.If(fits, [&] { Store(slot(run), term); });
      return Values{term};
    };
    const bool few = floats.constant().value_or(INT64_MAX) <= kMostInFloat * division_.width;
    const Folding sum{terms, 1, code_.Splat(0), Add, few ? "float" : "double"};
    const Value totals = Total(origin, sum).first, shares = code_.Array("float", division_.width);
    ForEachVector([&](const Value& c, const Value&) {
      Keep(shares + c, 1.0 / Join(Single(Vector(totals + c)), sum));
    });
    Spread(origin, [&](const Run& run, const Value& c) {
      const Variable term(code_.Splat(0));
      code_.If(
          fits, [&] { term.Set(Vector(slot(run))); },
          [&] { term.Set(decay(ReadMap(code_, run), c)); });
      return *term * Vector(shares + c);
    });
  }

  Code& code_;
  const Division& division_;
  const Node& anchor_ = *code_.schedule.anchor;
  const int axis_ = code_.schedule.axis;

  Span span_;                  // Along `axis_`: of a row, or of the rows that lie side by side.
  std::vector<Chunk> others_;  // A row's other axes, of which there is at least one.
  Values start_;
};

}  // namespace

int ScheduleReduction(Schedule& schedule, const LaneLimits& limits) {
  ChooseReductionAxis(schedule);
  // Results that are contiguous along another axis are transposed, if a work item has that axis.
  const Shape extents = RowExtents(*schedule.anchor);
  const bool reduces = schedule.anchor->is(op::kReduce);
  for (const Access& store : schedule.body.stores) {
    for (int i = 0; i < std::ssize(extents); ++i) {
      if (store.view.defaults.strides[i] == 1 && store.view.shape[i] != 1 &&
          (reduces ? extents[schedule.axis] == 1 : extents[i] != 1))
        schedule.second_axis = i;
    }
  }
  schedule.load_lanes =
      ChooseAccessLanes(schedule, schedule.maps()[0], schedule.axis, limits.load, limits);
  return kMaxLanes;
}

std::vector<Kernel> EmitReduction(const Schedule& schedule, const Allocator& allocator,
                                  const Cpu& cpu) {
  const Division division(schedule, allocator, cpu.lanes);
  std::vector<Kernel> kernels;
  if (division.pieces > 1) {
    Code code(schedule, allocator, cpu, cpu.lanes);
    Rows(code, division).EmitPartials();
    kernels = code.Finish();
    kernels.back().role = "fold_pieces";
  }
  Code code(schedule, allocator, cpu, cpu.lanes);
  Rows(code, division).Emit();
  kernels.push_back(std::move(code.Finish().back()));
  return kernels;
}

}  // namespace detfuse::cpu
