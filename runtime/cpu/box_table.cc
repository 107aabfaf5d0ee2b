#include "runtime/cpu/box_table.h"

#include <numeric>
#include <span>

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
    // A weight of 0 stays apart, since it turns an infinity into NaN.
    const auto add = [&](int index, float weight) {
      constexpr int kRecent = 6;
      const std::span recent(terms + (merges ? std::max(start, end - kRecent) : end), terms + end);
      const auto same = std::ranges::find_if(recent, [&](const Term& term) {
        return term.index == index && (term.weight == 0) == (weight == 0);
      });
      if (same == recent.end()) {
        terms[end++] = {index, weight};
      } else {
        same->weight += weight;
      }
    };
    const roi::Range range = axis.Visited(p);
    for (int i = 0; i < range.count; ++i) {
      const roi::Sample sample = axis.At(p, range.first + i);
      if (sample.low < 0) continue;
      add(sample.low, (1 - sample.weight) * scale);
      add(sample.high, sample.weight * scale);
    }
  }
  return starts[bins] = end;
}

void WeighBox(const BoxWeighing& a, const int64_t* levels, int64_t r) {
  int32_t* record = reinterpret_cast<int32_t*>(a.records) + r * a.record_words;
  int32_t* starts = record + kBoxFields;
  auto* terms = reinterpret_cast<Term*>(starts + a.bins_y + a.bins_x + 1);
  std::fill(record, starts + a.bins_y + a.bins_x + 1, 0);
  float box[4];
  const int64_t image = a.list.Load(r, box);
  if (!roi::IsValid(box, image, a.images)) return CountInvalidBox(a.invalid_boxes);
  if (a.drops_negative_areas && roi::HasNegativeArea(box)) return;

  int64_t level = a.levels - 1;
  while (roi::Area(box) < FromBits(levels[4 * level + 3])) --level;
  const int64_t height = levels[4 * level], width = levels[4 * level + 1];
  const roi::Settings settings{static_cast<int>(a.bins_y),
                               static_cast<int>(a.bins_x),
                               FromBits(levels[4 * level + 2]),
                               static_cast<int>(a.ratio),
                               a.aligned != 0,
                               static_cast<roi::Mode>(a.mode)};
  const roi::Axis y(box[1], box[3], settings.bins_y, height, settings);
  const roi::Axis x(box[0], box[2], settings.bins_x, width, settings);
  const bool merges = MergesTerms(a.ratio, settings.mode);
  const int rows = WeighAxis(y, a.bins_y, merges, roi::Share(settings.mode, y.samples, x.samples),
                             starts, terms, 0);
  const int all = WeighAxis(x, a.bins_x, merges, 1, starts + a.bins_y, terms, rows);
  record[kRowTerms] = std::min<int64_t>(2LL * y.samples, INT32_MAX);
  record[kColumnTerms] = std::min<int64_t>(2LL * x.samples, INT32_MAX);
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
    WeighBox(a, arguments + sizeof a / sizeof *arguments, r);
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
