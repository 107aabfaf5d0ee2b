#include "ops/roi_align.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <ranges>

#include "base/parallel.h"
#include "runtime/device/roi_regions.cuh"

namespace detfuse {
namespace {

using enum Condition::Relation;

constexpr int kMaxRatio = 256;

Status CheckLevels(const Node& node) {
  const int levels = CountLevels(node), rest = std::ssize(node.operands) - kRoiMap - levels;
  if (rest < 0 || rest % 2 != 0)
    return InvalidArgumentError("it needs one of `scales` for each map");
  const Numbers &scales = node.get(attr::kScales), &areas = node.get(attr::kAreas);
  const auto finite = [](float scale) { return std::isfinite(scale); };
  if (!finite(node.get(attr::kScale)) || !std::ranges::all_of(scales, finite))
    return InvalidArgumentError("the scale is not finite");
  if (!scales.empty() && node.get(attr::kScale) != 1)
    return InvalidArgumentError("it has both scale and scales");
  const LevelRule rule = node.get(attr::kLevels);
  if (rule == LevelRule::kAreas) {
    if (std::ssize(areas) == levels - 1 && std::ranges::is_sorted(areas) &&
        std::ranges::all_of(areas, [](float area) { return area >= 0; })) {
      return {};
    }
    return InvalidArgumentError(
        "it needs a rule in `levels`, or in `areas` the least area for each map after the first, "
        "in rising order");
  }
  if (!areas.empty())
    return InvalidArgumentError("it has both areas and the rule of ", NameIn(kLevelRules, rule));
  if (!(node.get(attr::kCanonicalSize) > 0 && node.get(attr::kFinestSize) > 0))
    return InvalidArgumentError("its sizes must be positive");
  if (rule == LevelRule::kMmdet) return {};
  RETURN_IF_ERROR(CheckList(node, attr::kLevelRange, 2, 0));
  const Ints& range = node.get(attr::kLevelRange);
  if (range[0] <= range[1] && range[1] - range[0] < levels) return {};
  return InvalidArgumentError("level_range ", Bracketed(range), " does not fit ", levels, " maps");
}

Status CheckMethod(const Node& node) {
  const bool rotated = node.get(attr::kRotated), pools = node.get(attr::kRoiPool) != RoiPool::kNone;
  const float angle_scale = node.get(attr::kAngleScale);
  if (!std::isnormal(angle_scale)) return InvalidArgumentError("angle_scale is 0 or not finite");
  if (!rotated && angle_scale != 1)
    return InvalidArgumentError("it has an angle_scale but is not rotated");
  if (pools && (rotated || node.get(attr::kAligned) || node.get(attr::kRatio) != 0))
    return InvalidArgumentError("roi_pool takes no rotated, aligned or ratio");
  if ((rotated || pools) &&
      (node.get(attr::kRoiMode) != roi::Mode::kAverage || node.get(attr::kPositionSensitive))) {
    return InvalidArgumentError(rotated ? "rotated" : "roi_pool",
                                " takes no mode or position_sensitive");
  }
  return {};
}

StatusOr<Shape> RoiAlignShape(const Node& node, Decision& valid) {
  RETURN_IF_ERROR(CheckList(node, attr::kSize, 2, 1));
  if (const int64_t ratio = node.get(attr::kRatio); ratio < 0 || ratio > kMaxRatio) {
    return InvalidArgumentError("the sampling ratio is ", ratio, " but must be from 0 to ",
                                kMaxRatio);
  }
  RETURN_IF_ERROR(CheckMethod(node));
  RETURN_IF_ERROR(CheckLevels(node));
  const Shape& first = node.data().type.shape;
  const int end_of_maps = kRoiMap + CountLevels(node);
  for (int i = kRoiMap; i < end_of_maps; ++i) {
    const Shape& map = node.operands[i]->type.shape;
    RETURN_IF_ERROR(CheckFloat(*node.operands[i], "map", 4));
    valid.Require({Cat("the image count of map ", i - kRoiMap), map[0], kEquals, first[0]});
    valid.Require({Cat("the channel count of map ", i - kRoiMap), map[1], kEquals, first[1]});
  }
  Dim count = 0;
  for (int i = 0; i < std::ssize(node.operands); i = std::max(i + 2, end_of_maps)) {
    const Type &boxes = node.operands[i]->type, &batch = node.operands[i + 1]->type;
    RETURN_IF_ERROR(CheckFloat(*node.operands[i], "boxes", 2));
    if (batch.rank() != 1)
      return InvalidArgumentError("the batch indices must be of rank 1, not ", batch);
    valid.Require({"the length of a box", boxes.shape[1], kEquals, BoxLengthOf(node)});
    valid.Require({"the number of batch indices, one for each of the rois,", batch.shape[0],
                   kEquals, boxes.shape[0]});
    count = count + boxes.shape[0];
  }
  const Ints& size = node.get(attr::kSize);
  const int64_t spread = node.get(attr::kPositionSensitive) ? size[0] * size[1] : 1;
  valid.Require({"the channel count, one for each bin,", first[1], kMultipleOf, spread});
  return Shape{count, first[1] / spread, size[0], size[1]};
}

// Returns whether the box is valid.
bool PoolBox(const Evaluation& e, const std::vector<RoiLevel>& levels, int list, int64_t r,
             float* out) {
  const roi::Method method = levels[0].settings.method;
  const int length = roi::BoxLength(method);
  roi::Box box = {};
  std::copy_n(e.operands[list].as<float>() + length * r, length, box);
  const Tensor& batch = e.operands[list + 1];
  const int64_t image =
      IsFloat(batch.dtype) ? CastElement<int64_t>(batch.as<float>()[r]) : batch.as<int64_t>()[r];
  const RoiLevel& level =
      *std::ranges::upper_bound(levels, roi::Area(box, method), {}, &RoiLevel::area_limit);
  const roi::Settings& settings = level.settings;
  const Tensor& map = e.operands[level.operand];
  if (!roi::IsValid(box, image, map.shape[0])) return false;
  if (roi::HasNegativeArea(box, method) && DropsNegativeAreas(e.node)) return true;
  const bool spreads = e.node.get(attr::kPositionSensitive);
  roi::VisitRegion(box, map.shape[2], map.shape[3], settings, [&](const auto& region) {
    int64_t element = 0;
    ForEachIndex({e.result.shape[1], settings.bins_y, settings.bins_x}, [&](const Ints& i) {
      const float* channel =
          map.as<float>() + image * map.strides[0] + (spreads ? element : i[0]) * map.strides[1];
      const auto read = [&](int y, int x) {
        return [pixel = channel[y * map.strides[2] + x]](int) { return pixel; };
      };
      double value[1];
      region.PoolBin(i[1], i[2], read, 1, value);
      out[element++] = value[0];
    });
  });
  return true;
}

void EvaluateRoiAlign(Evaluation& e) {
  const std::vector<RoiLevel> levels = LevelsOf(e.node);
  std::atomic<int64_t> invalid = 0;
  for (const BoxList& list : BoxListsOf(e.node)) {
    const int64_t first = list.first.Evaluate(e.bindings);
    ParallelFor(list.count.Evaluate(e.bindings), e.threads, [&](int64_t r) {
      invalid += !PoolBox(e, levels, list.operand, r,
                          e.result.as<float>() + (first + r) * e.result.strides[0]);
    });
  }
  e.invalid_boxes = invalid;
}

// The position of the map that a named rule picks, before it is limited to the maps present.
// Each step rounds to fp32, as in the rule's own framework.
float PositionByRule(const Node& node, float area) {
  const auto log2 = [](float x) { return static_cast<float>(std::log2(static_cast<double>(x))); };
  const LevelRule rule = node.get(attr::kLevels);
  const float side = std::sqrt(area);
  if (rule == LevelRule::kMmdet)
    return std::floor(log2(side / node.get(attr::kFinestSize) + 1e-6f));
  const float ratio = side / node.get(attr::kCanonicalSize),
              canonical = node.get(attr::kCanonicalLevel);
  const float level = rule == LevelRule::kTorchvision ? canonical + log2(ratio) + 1e-6f
                                                      : canonical + log2(ratio + 1e-8f);
  const Ints& range = node.get(attr::kLevelRange);
  return std::min<float>(std::floor(level), range[1]) - range[0];
}

}  // namespace

roi::Method MethodOf(const Node& node) {
  const RoiPool pool = node.get(attr::kRoiPool);
  if (pool == RoiPool::kTorchvision) return roi::Method::kRoundedPixels;
  if (pool == RoiPool::kMmcv) return roi::Method::kUnroundedPixels;
  return node.get(attr::kRotated) ? roi::Method::kRotated : roi::Method::kUpright;
}

int CountLevels(const Node& node) { return std::max<int>(node.get(attr::kScales).size(), 1); }

bool DropsNegativeAreas(const Node& node) {
  // With one map, a framework's own rule is never asked.
  const size_t least_maps = node.get(attr::kLevels) == LevelRule::kAreas ? 1 : 2;
  return node.get(attr::kScales).size() >= least_maps &&
         node.get(attr::kNegativeArea) == NegativeArea::kZeros;
}

float LeastArea(const std::function<bool(float)>& reaches) {
  const auto bits = std::views::iota(0, std::bit_cast<int>(INFINITY));  // They order as floats do.
  const auto misses = [&](int area) { return !reaches(std::bit_cast<float>(area)); };
  return std::bit_cast<float, int>(std::ranges::partition_point(bits, misses) - bits.begin());
}

std::vector<RoiLevel> LevelsOf(const Node& node) {
  const Ints& size = node.get(attr::kSize);
  const Numbers &scales = node.get(attr::kScales), &areas = node.get(attr::kAreas);
  std::vector<RoiLevel> levels;
  for (int i = 0; i < CountLevels(node); ++i) {
    const roi::Settings settings{static_cast<int>(size[0]),
                                 static_cast<int>(size[1]),
                                 scales.empty() ? node.get(attr::kScale) : scales[i],
                                 static_cast<int>(node.get(attr::kRatio)),
                                 node.get(attr::kAligned),
                                 node.get(attr::kRoiMode),
                                 MethodOf(node),
                                 node.get(attr::kAngleScale)};
    const auto reaches = [&](float area) { return PositionByRule(node, area) >= i; };
    const float least = i == 0 ? 0 : areas.empty() ? LeastArea(reaches) : areas[i - 1];
    if (i > 0) levels.back().area_limit = least;
    levels.push_back({kRoiMap + i, settings, least, INFINITY});
  }
  return levels;
}

std::vector<BoxList> BoxListsOf(const Node& node) {
  std::vector<BoxList> lists;
  Dim first = 0;
  for (int i = 0; i < std::ssize(node.operands); i = std::max(i + 2, kRoiMap + CountLevels(node))) {
    lists.push_back({i, first, node.operands[i]->type.shape[0]});
    first = first + lists.back().count;
  }
  return lists;
}

std::vector<OpDef> RoiOps() {
  const std::vector<AttributeDef> attributes = {{attr::kSize, Ints{}},
                                                {attr::kScale, 1.0f},
                                                {attr::kRatio, 0},
                                                {attr::kAligned, false},
                                                {attr::kRoiMode, roi::Mode::kAverage},
                                                {attr::kPositionSensitive, false},
                                                {attr::kRotated, false},
                                                {attr::kAngleScale, 1.0f},
                                                {attr::kRoiPool, RoiPool::kNone},
                                                {attr::kScales, Numbers{}},
                                                {attr::kLevels, LevelRule::kAreas},
                                                {attr::kAreas, Numbers{}},
                                                {attr::kLevelRange, Ints{}},
                                                {attr::kCanonicalSize, 224.0f},
                                                {attr::kCanonicalLevel, 4},
                                                {attr::kFinestSize, 56.0f},
                                                {attr::kNegativeArea, NegativeArea::kZeros}};
  return {{op::kRoiAlign, OpKind::kAnchor, "boxes, batch, map, ..., [boxes, batch], ...",
           Cat("[RoIAlign](roi.md), upright or rotated, or RoIPool, on one map or a pyramid. "
               "`ratio` is at most ",
               kMaxRatio),
           attributes, RoiAlignShape, EvaluateRoiAlign, 0, kRoiMap, CountLevels}};
}

}  // namespace detfuse
