#include "codegen/cpu/ring.h"

namespace detfuse::cpu {

Range Reach(const Node& conv, const Slide& slide, const Range& results) {
  if (!conv.is(op::kConvTranspose))
    return {slide.At(results.first, 0), slide.At(results.end - 1, slide.taps - 1) + 1};
  // Division rounds towards zero, so these are first moved to the right of it.
  const Value span = (slide.taps - 1) * slide.dilation, shift = span * slide.stride + slide.pad;
  return {(results.first + shift - span + slide.stride - 1) / slide.stride - span,
          (results.end - 1 + shift) / slide.stride - span + 1};
}

int64_t MostReach(const Node& conv, int axis, int64_t results) {
  const int64_t taps = *conv.operands[1]->type.shape[2 + axis].constant(),
                stride = conv.get(attr::kStrides)[axis],
                span = SaturatingMul(taps - 1, conv.get(attr::kDilations)[axis]);
  if (conv.is(op::kConvTranspose)) return SaturatingAdd(span, results - 1) / stride + 1;
  return SaturatingAdd(SaturatingMul(results - 1, stride), SaturatingAdd(span, 1));
}

RingLayout::RingLayout(const Node& conv, const Cpu& cpu, int64_t results, bool planar)
    : planar(planar), rows(std::min(MostReach(conv, 0, 1), kMaxExtent)) {
  const int64_t channels = *conv.data().type.shape[1].constant();
  const int64_t phases = conv.is(op::kConvTranspose) ? conv.get(attr::kStrides)[1] : 1;
  const int64_t columns = std::min(MostReach(conv, 1, results + kOvershoot * phases), kMaxExtent);
  pixel_pitch = planar ? 1 : CountTiles(channels, cpu.lanes) * cpu.lanes;
  // Odd numbers of lines spread these over the sets of the cache.
  const auto spread = [](int64_t floats) {
    return (CountTiles(floats, kLineFloats) | 1) * kLineFloats;
  };
  channel_pitch = planar ? spread(columns) : 1;
  row_pitch = spread(planar ? channel_pitch * channels : columns * pixel_pitch);
}

Ring::Ring(Code& code, const Node& conv, const RingLayout& layout, const Range& columns)
    : RingLayout(layout),
      code_(code),
      conv_(conv),
      data_(code.Scratch(floats())),
      next_row_(code.Scratch(1, "i64")),
      y_(code, WindowOf(conv)[0]) {
  const Range reach = Reach(conv, Slide(code, WindowOf(conv)[1]), columns);
  origin_ = reach.first;
  columns_ = {Max(reach.first, 0), Min(reach.end, code.Size(conv.data().type.shape[3]))};
}

Value Ring::At(const Value& row, const Value& column) const {
  return data_ + (row % rows * row_pitch + (column - origin_) * pixel_pitch);
}

Value Ring::Padded(const Value& row, const Value& column) const {
  return data_ +
         (Select(y_.Inside(row), row % rows, rows) * row_pitch + (column - origin_) * pixel_pitch);
}

void Ring::Clear() const {
  Store(next_row_, 0);
  code_.For(0, floats(), code_.lanes, [&](const Value& i) { Store(data_ + i, code_.Splat(0)); });
}

void Ring::Fill(const Value& y, const std::function<void(const Value&)>& write) const {
  const Range reach = Reach(conv_, y_, {y, y + 1});
  const Value first = Max(Load(next_row_), reach.first), end = Min(reach.end, y_.in);
  code_.For(first, end, 1, write);
  Store(next_row_, Max(first, end));
}

}  // namespace detfuse::cpu
