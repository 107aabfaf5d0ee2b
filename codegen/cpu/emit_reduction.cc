// Reductions, softmax and group norm. One thread takes each row, and sums in doubles.
#include <cmath>

#include "codegen/cpu/emit.h"
#include "codegen/cpu/math.h"
#include "codegen/cpu/section.h"
#include "ops/ops.h"

namespace detfuse::cpu {
namespace {

class Rows {
 public:
  explicit Rows(Code& code) : code_(code) {
    const Shape& shape = anchor_.data().type.shape;
    const bool norm = anchor_.is(op::kGroupNorm);
    // Whole rows may lie side by side in one vector.
    const int64_t across = extents_[axis_].constant().value_or(0);
    side_by_side_ = across == 1 || (norm && axis_ == 1 && across > 0 && code.lanes % across == 0);
    shared_lanes_ = side_by_side_ ? across : code.lanes;
    origin_.resize(shape.size());
    const auto place = [&](int i) {
      const Dim rows = extents_[i] == 1 ? shape[i]
                       : norm && i == 1 ? anchor_.get(attr::kGroups)
                                        : 1;
      origin_[i] = code.TakeComponent(rows) * code.Size(extents_[i]);
    };
    if (side_by_side_) {
      const Chunk rows = code.TakeChunk(axis_, shape[axis_], code.lanes);
      origin_[axis_] = rows.start;
      span_ = rows;
    } else {
      place(axis_);
      span_ = {axis_, code.Size(extents_[axis_])};
    }
    for (int i = shape.size() - 1; i >= 0; --i) {
      if (i != axis_) place(i);
    }
  }

  void Emit() {
    const Value count = Cast("sitofp", code_.Size(Product(extents_)), "double");
    const auto narrow = [](const Value& x) { return Cast("fptrunc", x, "float"); };
    if (anchor_.is(op::kSoftmax)) {
      const Value largest = Extreme(1);
      const Value share =
          narrow(1.0 / Sums({[&](const Value& x) { return Wide(Exp(x - largest)); }})[0]);
      return Spread([&](const Value& x) { return Exp(x - largest) * share; });
    }
    if (anchor_.is(op::kGroupNorm)) {
      const Values sums = Sums({Wide, [](const Value& x) { return Wide(x) * Wide(x); }});
      const Value mean = sums[0] / count, variance = Max(sums[1] / count - mean * mean, 0.0);
      const Value centre = narrow(mean),
                  scale = narrow(1.0 / Intrinsic("sqrt", variance + anchor_.get(attr::kEpsilon)));
      return Spread([&](const Value& x) { return (x - centre) * scale; });
    }
    const ReduceMode mode = anchor_.get(attr::kReduceMode);
    const Value result = mode == ReduceMode::kSum    ? narrow(Sums({Wide})[0])
                         : mode == ReduceMode::kMean ? narrow(Sums({Wide})[0] / count)
                                                     : Extreme(mode == ReduceMode::kMax ? 1 : -1);
    EmitSection(code_, code_.schedule.body,
                {origin_, axis_, code_.Mask(side_by_side_ ? span_.count : 1)}, result);
  }

 private:
  using Visit = std::function<void(const Run&, const Value&)>;
  using Term = std::function<Value(const Value&)>;
  using Combine = std::function<Value(const Value&, const Value&)>;

  static Value Wide(const Value& x) { return Cast("fpext", x, "double"); }

  void ForEach(const Visit& visit, size_t depth, const Values& at) {
    if (depth == at.size()) {
      return code_.ForEachRun(span_, [&](const Value& i, const Value& mask) {
        const Run run{Moved(at, axis_, i), axis_, mask};
        visit(run, ReadMap(code_, run));
      });
    }
    code_.For(static_cast<int>(depth) == axis_ ? 1 : code_.Size(extents_[depth]),
              [&](const Value& i) { ForEach(visit, depth + 1, Moved(at, depth, i)); });
  }

  // Folds these terms of each element over its row, and leaves the results in each of its lanes.
  Values Fold(const std::vector<Term>& terms, const Value& none, const Combine& combine) {
    const std::vector<Variable> totals = Variables(terms.size(), none);
    const Visit add = [&](const Run& run, const Value& x) {
      const Values values = ListOf(terms, [&](const Term& term) { return term(x); });
      for (size_t i = 0; i < terms.size(); ++i)
        totals[i].Set(combine(*totals[i], Select(run.mask, values[i], none)));
    };
    ForEach(add, 0, origin_);
    return ListOf(totals, [&](const Variable& total) {
      Value result = *total;
      for (int apart = 1; apart < shared_lanes_; apart *= 2)
        result =
            combine(result, Shuffle(result, result, code_.lanes, [&](int l) { return l ^ apart; }));
      return result;
    });
  }

  Values Sums(const std::vector<Term>& terms) {
    return Fold(terms, code_.Typed(0, "double", code_.lanes), std::plus<Value>());
  }

  Value Extreme(int sign) {
    return Fold({std::identity()}, code_.Splat(-sign * INFINITY), sign > 0 ? Max : Min)[0];
  }

  void Spread(const Term& apply) {
    ForEach([&](const Run& run,
                const Value& x) { EmitSection(code_, code_.schedule.body, run, apply(x)); },
            0, origin_);
  }

  Code& code_;
  const Node& anchor_ = *code_.schedule.anchor;
  const int axis_ = code_.schedule.axis;
  const Shape extents_ = RowExtents(anchor_);
  bool side_by_side_;
  int shared_lanes_;  // By one row.
  Values origin_;
  Span span_;
};

}  // namespace

void EmitReduction(Code& code) { Rows(code).Emit(); }

}  // namespace detfuse::cpu
