#include "runtime/cpu/box_table.h"

#include <numeric>
#include <span>

#include "runtime/device/roi_regions.cuh"

namespace detfuse::cpu {
namespace {

struct Term {
  int32_t index;
  float weight;
};

class Record {
 public:
  Record(const BoxWeighing& a, int64_t r)
      : bins_y_(a.bins_y),
        bins_x_(a.bins_x),
        fields_(reinterpret_cast<int32_t*>(a.records) + r * a.record_words),
        starts_(fields_ + kBoxFields),
        terms_(reinterpret_cast<Term*>(starts_ + bins_y_ + bins_x_ + 1)),
        room_(reinterpret_cast<Term*>(fields_ + a.record_words) - terms_) {
    std::fill(fields_, starts_ + bins_y_ + bins_x_ + 1, 0);
  }

  int32_t& operator[](BoxField field) { return fields_[field]; }

  void Fill(const roi::UprightRegion& box) {
    const bool merges = MergesTerms(box.y.adaptive ? 0 : box.y.samples, box.mode);
    const float share = roi::Share(box.mode, box.y.samples, box.x.samples);
    ForEachBin([&](bool row, int p) {
      const roi::Axis& axis = row ? box.y : box.x;
      const roi::Range range = axis.Visited(p);
      const int start = end_;
      for (int i = 0; i < range.count; ++i) {
        const auto [low, high, weight] = axis.At(p, range.first + i);
        if (low < 0) continue;
        Merge({low, (1 - weight) * (row ? share : 1)}, merges ? start : end_);
        Merge({high, weight * (row ? share : 1)}, merges ? start : end_);
      }
    });
    fields_[kRowTerms] = std::min<int64_t>(2LL * box.y.samples, INT32_MAX);
    fields_[kColumnTerms] = std::min<int64_t>(2LL * box.x.samples, INT32_MAX);
    fields_[kRegular] = !merges && end_ == 2LL * box.y.samples * (bins_y_ + bins_x_);
    EncloseTerms();
  }

  void Fill(const roi::PixelRegion& box) {
    ForEachBin([&](bool row, int p) {
      const roi::Range range = (row ? box.y : box.x).Pixels(p);
      for (int i = 0; i < range.count; ++i) Append({range.first + i, 0});
    });
    EncloseTerms();
  }

  void Fill(const roi::RotatedRegion& box) {
    if (box.height == 0 || box.width == 0) return;
    ForEachBin([&](bool row, int p) {
      const roi::Range range = row ? box.Rows(p) : box.Columns(p);
      for (int i = 0; i < range.count; ++i)
        Append({p, (row ? box.down : box.across).Position(p, range.first + i)});
    });
    const float share = roi::Share(roi::Mode::kAverage, box.down.samples, box.across.samples);
    std::ranges::transform(std::array{box.centre.y, box.centre.x, box.sine, box.cosine, share},
                           fields_ + kCentreY, [](float x) { return std::bit_cast<int32_t>(x); });
    if (rows().empty() || columns().empty()) return;

    // Rounding keeps the samples' order, so those at the corners reach furthest.
    const auto [top, bottom] = std::ranges::minmax(rows(), {}, &Term::weight);
    const auto [left, right] = std::ranges::minmax(columns(), {}, &Term::weight);
    fields_[kTop] = fields_[kLeft] = INT32_MAX;
    for (const Term& v : {top, bottom}) {
      for (const Term& u : {left, right}) {
        const auto [y, x] = box.Place(v.weight, u.weight);
        Enclose(y, box.height, fields_[kTop], fields_[kBottom]);
        Enclose(x, box.width, fields_[kLeft], fields_[kRight]);
      }
    }
  }

 private:
  std::span<const Term> rows() const { return {terms_, terms_ + starts_[bins_y_]}; }
  std::span<const Term> columns() const { return {terms_ + starts_[bins_y_], terms_ + end_}; }

  // `list(row, p)` appends the terms of row or column `p` of the bins.
  void ForEachBin(const auto& list) {
    for (int bin = 0; bin < bins_y_ + bins_x_; ++bin) {
      list(bin < bins_y_, bin < bins_y_ ? bin : bin - bins_y_);
      starts_[bin + 1] = end_;
    }
  }

  void Append(Term term) {
    if (end_ < room_) terms_[end_++] = term;
  }

  // Joins a recent term from `start` on, if one has its index. A weight of 0 stays apart, since it
  // turns an infinity into NaN.
  void Merge(Term term, int start) {
    constexpr int kRecent = 6;
    const std::span recent(terms_ + std::max(start, end_ - kRecent), terms_ + end_);
    const auto same = std::ranges::find_if(recent, [&](const Term& other) {
      return other.index == term.index && (other.weight == 0) == (term.weight == 0);
    });
    if (same == recent.end()) return Append(term);
    same->weight += term.weight;
  }

  void EncloseTerms() {
    for (const auto& [terms, field] : {std::pair(rows(), kTop), std::pair(columns(), kLeft)}) {
      if (terms.empty()) continue;
      const auto [first, last] = std::ranges::minmax(terms, {}, &Term::index);
      fields_[field] = first.index;
      fields_[field + 1] = last.index + 1;
    }
  }

  // Widens a stretch of pixels for a sample, or the nearest that is on the map. NaN takes them all.
  static void Enclose(float position, int length, int32_t& first, int32_t& end) {
    first = std::min(first, roi::SampleAt(fminf(fmaxf(position, 0), length), length).low);
    end = std::max(end, roi::SampleAt(fmaxf(fminf(position, length), 0), length).high + 1);
  }

  int bins_y_, bins_x_, end_ = 0;
  int32_t *fields_, *starts_;
  Term* terms_;
  int64_t room_;
};

void WeighBox(const BoxWeighing& a, const int64_t* levels, int64_t r) {
  Record record(a, r);
  const auto method = static_cast<roi::Method>(a.method);
  roi::Box box;
  const int64_t image = a.list.Load(r, method, box);
  if (!roi::IsValid(box, image, a.images)) return CountInvalidBox(a.invalid_boxes);
  if (a.drops_negative_areas && roi::HasNegativeArea(box, method)) return;

  int64_t level = a.levels - 1;
  while (roi::Area(box, method) < FromBits(levels[4 * level + 3])) --level;
  record[kLevel] = level;
  record[kImage] = image;
  const roi::Settings settings{static_cast<int>(a.bins_y),
                               static_cast<int>(a.bins_x),
                               FromBits(levels[4 * level + 2]),
                               static_cast<int>(a.ratio),
                               a.aligned != 0,
                               static_cast<roi::Mode>(a.mode),
                               method,
                               FromBits(a.angle_scale_bits)};
  roi::VisitRegion(box, levels[4 * level], levels[4 * level + 1], settings,
                   [&](const auto& region) { record.Fill(region); });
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
