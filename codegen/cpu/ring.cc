#include "codegen/cpu/ring.h"

#include "codegen/cpu/taps.h"

namespace detfuse::cpu {

Range Reach(Code& code, const Node& conv, int axis, const Range& results) {
  const Slide slide(code, WindowOf(conv)[axis]);
  if (!conv.is(op::kConvTranspose))
    return {slide.At(results.first, 0), slide.At(results.end - 1, slide.taps - 1) + 1};
  // Division rounds towards zero, so these are first moved to the right of it.
  const Value span = (slide.taps - 1) * slide.dilation, shift = span * slide.stride + slide.pad;
  return {(results.first + shift - span + slide.stride - 1) / slide.stride - span,
          (results.end - 1 + shift) / slide.stride - span + 1};
}

int64_t MostReach(const Node& conv, int axis, int64_t results) {
  const WindowAxis window = WindowOf(conv)[axis];
  const int64_t span = SaturatingMul(*window.taps.constant() - 1, window.dilation);
  if (conv.is(op::kConvTranspose)) return SaturatingAdd(span, results - 1) / window.stride + 1;
  return SaturatingAdd(SaturatingMul(results - 1, window.stride), SaturatingAdd(span, 1));
}

RingLayout::RingLayout(const Node& conv, const Cpu& cpu, int64_t results, bool planar)
    : planar(planar), rows(std::min(MostReach(conv, 0, 1), kMaxExtent)) {
  const Window window = WindowOf(conv);
  const int64_t channels = *conv.data().type.shape[1].constant();
  const int64_t phases = conv.is(op::kConvTranspose) ? window[1].stride : 1;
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
      height_(code.Size(conv.data().type.shape[2])) {
  const Range reach = Reach(code, conv, 1, columns);
  origin_ = reach.first;
  columns_ = {Max(reach.first, 0), Min(reach.end, code.Size(conv.data().type.shape[3]))};
}

Value Ring::At(const Value& row, const Value& column) const {
  return data_ + (row % rows * row_pitch + (column - origin_) * pixel_pitch);
}

Value Ring::Padded(const Value& row, const Value& column) const {
  const Value inside = Slide(code_, WindowOf(conv_)[0]).Inside(row);
  return data_ + (Select(inside, row % rows, rows) * row_pitch + (column - origin_) * pixel_pitch);
}

void Ring::Clear() const {
  Store(next_row_, 0);
  code_.For(0, floats(), code_.lanes, [&](const Value& i) { Store(data_ + i, code_.Splat(0)); });
}

void Ring::Fill(const Value& y, const std::function<void(const Value&)>& write) const {
  const Range reach = Reach(code_, conv_, 0, {y, y + 1});
  const Value first = Max(Load(next_row_), reach.first), end = Min(reach.end, height_);
  code_.For(first, end, 1, write);
  Store(next_row_, Max(first, end));
}

}  // namespace detfuse::cpu
