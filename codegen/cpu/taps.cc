#include "codegen/cpu/taps.h"

#include "codegen/cpu/math.h"
#include "codegen/cpu/section.h"

namespace detfuse::cpu {
namespace {

using Take = std::function<void(const Value&, const Value&)>;

Value ReadElement(Code& code, int operand, const Tap& tap, const Value& channel) {
  const Memory memory = code.MemoryOf(code.schedule.anchor_loads[operand], 1);
  const Values& strides = memory.strides;
  return Widen(Load(memory.base + (tap.n * strides[0] + channel * strides[1] + tap.y * strides[2] +
                                   tap.x * strides[3])),
               memory.dtype);
}

// For the channels from `first` to `end`, which share their offsets.
void Interpolate(Code& code, const Tap& tap, const Value& group, const Value& first,
                 const Value& end, const Take& take) {
  const Schedule& schedule = code.schedule;
  const Values filter = code.Sizes(schedule.anchor_loads[1].view.shape),
               map = code.Sizes(schedule.map().view.shape);
  const Value index = (group * filter[2] + tap.r) * filter[3] + tap.s;
  Value scale = schedule.anchor_loads.size() > 3 ? ReadElement(code, 3, tap, index)
                                                 : code.Typed(1.0, "float");
  Value near = true, low[2], share[2];
  for (const int i : {0, 1}) {
    const Value position =
        ToFloat(i == 0 ? tap.row : tap.column) + ReadElement(code, 2, tap, index * 2 + i);
    const Value on_map = (position > -1.0) & (position < ToFloat(map[2 + i]));
    const Value safe = Select(on_map, position, 0.0), whole = Intrinsic("floor", safe);
    scale = Select(position != position, position, scale);
    near = near & on_map;
    low[i] = Cast("fptosi", whole, "i64");
    share[i] = safe - whole;
  }
  code.ForEachRun({1, end - first}, [&](const Value& c, const Value& mask) {
    Value sum = code.Splat(0);
    for (const int corner : {0, 1, 2, 3}) {
      const Value row = low[0] + corner / 2, column = low[1] + corner % 2;
      const Value inside = near & (row >= 0) & (row < map[2]) & (column >= 0) & (column < map[3]);
      const Value weight =
          (corner / 2 ? share[0] : 1.0 - share[0]) * (corner % 2 ? share[1] : 1.0 - share[1]);
      sum = MulAdd(weight, ReadMap(code, {{tap.n, first + c, row, column}, 1, mask}, inside), sum);
    }
    take(first + c, sum * scale);
  });
}

}  // namespace

Slide::Slide(Code& code, const WindowAxis& axis)
    : in(code.Size(axis.in)),
      out(code.Size(axis.out)),
      taps(code.Size(axis.taps)),
      pad(code.Size(axis.pad)),
      far_pad(code.Size(axis.far_pad)),
      dilation(axis.dilation),
      stride(axis.stride),
      padded(axis.pad != 0 || axis.far_pad != 0 || code.schedule.anchor->is(op::kConvTranspose)) {}

void ReadUnderTap(Code& code, const Tap& tap, const Value& first, const Value& count,
                  const Take& take) {
  const Node& conv = *code.schedule.anchor;
  if (!conv.is(op::kDeformConv)) {
    return code.ForEachRun({1, count}, [&](const Value& c, const Value& mask) {
      take(c, ReadMap(code, {{tap.n, first + c, tap.row, tap.column}, 1, mask}, tap.inside));
    });
  }
  const Value size = Max(code.Size(conv.data().type.shape[1] / conv.get(attr::kOffsetGroups)), 1);
  code.For(first / size, (first + count + size - 1) / size, 1, [&](const Value& group) {
    Interpolate(code, tap, group, Max(first, group * size), Min(first + count, (group + 1) * size),
                [&](const Value& c, const Value& vector) { take(c - first, vector); });
  });
}

void ForEachSegment(Code& code, const Value& first, const Value& count, const Value& height,
                    const Value& width, const std::function<void(const Segment&)>& visit) {
  code.For(first / width, (first + count + width - 1) / width, 1, [&](const Value& row) {
    const Value start = first - row * width, x = Max(start, 0);
    visit({row / height, row % height, x, Min(start + count, width) - x, x - start});
  });
}

}  // namespace detfuse::cpu
