#include "codegen/cpu/box_table.h"

#include <cmath>
#include <numeric>
#include <span>

#include "ops/roi_align.h"

namespace detfuse::cpu {
namespace {

struct Term {
  int32_t index;
  float weight;
};

// Appends the terms of each bin, and returns where they end.
int WeighAxis(const roi::Axis& axis, int bins, bool merges, float scale, int32_t* starts,
              Term* terms, int end) {
  for (int p = 0; p < bins; ++p) {
    const int start = starts[p] = end;
    const auto add = [&](int index, float weight) {
      const std::span recent(terms + std::max(start, end - 2), terms + end);
      const auto same = merges ? std::ranges::find(recent, index, &Term::index) : recent.end();
      if (same == recent.end()) {
        terms[end++] = {index, weight * scale};
      } else {
        same->weight += weight * scale;
      }
    };
    const roi::Range range = axis.Visited(p);
    for (int i = 0; i < range.count; ++i) {
      const roi::Sample sample = axis.At(p, range.first + i);
      if (sample.low < 0) continue;
      add(sample.low, 1 - sample.weight);
      add(sample.high, sample.weight);
    }
  }
  return starts[bins] = end;
}

void WeighBox(const BoxWeighing& a, int64_t r) {
  int32_t* record = reinterpret_cast<int32_t*>(a.records) + r * a.record_words;
  int32_t* starts = record + kBoxFields;
  auto* terms = reinterpret_cast<Term*>(starts + a.bins_y + a.bins_x + 1);
  std::fill(record, starts + a.bins_y + a.bins_x + 1, 0);
  float box[4];
  const int64_t image = a.list.Load(r, box);
  if (!roi::IsValid(box, image, a.images)) return CountInvalidBox(a.invalid_boxes);

  const std::span levels(&a.levels[0], a.level_count);
  size_t level = levels.size() - 1;
  while (roi::Area(box) < FromBits(levels[level].least_area_bits)) --level;
  const roi::Settings settings{static_cast<int>(a.bins_y), static_cast<int>(a.bins_x),
                               FromBits(levels[level].scale_bits), static_cast<int>(a.ratio),
                               a.aligned != 0};
  const roi::Axis y(box[1], box[3], settings.bins_y, levels[level].height, settings);
  const roi::Axis x(box[0], box[2], settings.bins_x, levels[level].width, settings);
  const bool merges = a.ratio == 0 || a.ratio > kMaxRegularRatio;
  const int rows = WeighAxis(
      y, a.bins_y, merges, roi::Share(roi::Mode::kAverage, y.samples, x.samples), starts, terms, 0);
  const int all = WeighAxis(x, a.bins_x, merges, 1, starts + a.bins_y, terms, rows);
  record[kLevel] = level;
  record[kImage] = image;
  record[kRegular] = !merges && all == 2 * a.ratio * (a.bins_y + a.bins_x);
  if (rows == 0) return;
  const auto [top, bottom] = std::ranges::minmax(std::span(terms, rows), {}, &Term::index);
  record[kTop] = top.index;
  record[kBottom] = bottom.index + 1;
}

}  // namespace

void WeighBoxes(const int64_t* arguments, int64_t item, std::byte*) {
  const auto& a = *reinterpret_cast<const BoxWeighing*>(arguments);
  for (int64_t r = item * kBoxesInItem; r < std::min(a.count, (item + 1) * kBoxesInItem); ++r)
    WeighBox(a, r);
}

void OrderBoxes(const int64_t* arguments, int64_t, std::byte*) {
  const auto& a = *reinterpret_cast<const BoxOrdering*>(arguments);
  const std::span order(reinterpret_cast<int32_t*>(a.order), a.count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t r) {
    const int32_t* record = reinterpret_cast<const int32_t*>(a.records) + r * a.record_words;
    return std::tuple(record[kImage], record[kLevel], record[kTop]);
  });
}

}  // namespace detfuse::cpu
