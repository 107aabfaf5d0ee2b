// The CPU's hand-written `arg_max`, `top_k`, `nonzero` and `nms`.
#include "runtime/cpu/selection.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/device/selection.cuh"
#include "runtime/device/selection_arguments.cuh"

namespace detfuse {
namespace {

using namespace selection;

using Rows = RowArguments<HostOperand>;
using NonZero = NonZeroArguments<HostOperand>;
using Nms = NmsArguments<HostOperand>;

// Every instruction set has these, so the kernels are compiled once.
constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));

bool Any(Mask mask) {
  using Halves = uint64_t __attribute__((vector_size(sizeof mask)));
  const auto halves = reinterpret_cast<Halves>(mask);
  return (halves[0] | halves[1]) != 0;
}

Floats Splat(float x) { return Floats{x, x, x, x}; }

// From any address, aligned to a vector or not.
Floats Load(const void* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class T>
T* At(int64_t address) {
  return reinterpret_cast<T*>(address);
}

// As a float, an int or a long long.
template <class T>
auto Widen(T x) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::conditional_t<sizeof x == 8, long long, int>>(x);
  } else {
    return static_cast<float>(x);
  }
}

template <class T>
struct Row {
  const T* data;
  int64_t step, length;

  auto operator[](int64_t i) const { return Widen(data[i * step]); }
};

// Where the element with this flat index over the axes from `first` on lies.
int64_t Offset(const HostOperand<kAxes>& tensor, const Word* extent, int first, int64_t index) {
  int64_t offset = 0;
  for (int axis = first; index > 0; index /= extent[axis++])
    offset += index % extent[axis] * tensor.stride[axis];
  return offset;
}

template <class T>
int64_t Find(const Row<T>& row, const Search& search) {
  if (row.length == 0) return 0;
  int64_t found = 0;
  auto best = row[0];
  for (int64_t i = 1; i < row.length; ++i) {
    const auto x = row[i];
    if ((search.largest ? x < best : x > best) || !search.Replaces(x, best)) continue;
    best = x;
    found = i;
  }
  return found;
}

// The largest that each lane has met, and where it first did.
struct Record {
  void Meet(Floats x, Mask position) {
    at = x <= best ? at : position;
    best = x > best ? x : best;
  }

  Floats best;
  Mask at;
};

// The last of equals is the first that is met on the way back. So a search counts its steps, and
// this turns those into a position.
int64_t Mirrored(int64_t steps, int64_t last, const Search& search) {
  return search.last ? last - steps : steps;
}

// A row without gaps is read in vectors, of which the last two may overlap.
int64_t FindAlong(const Row<float>& row, const Search& search) {
  if (row.step != 1 || row.length < 2 * kLanes) return Find(row, search);
  const float sign = search.largest ? 1 : -1;
  const int32_t last = row.length - kLanes, direction = search.last ? -1 : 1;
  const float* first = row.data + Mirrored(0, last, search);
  const Mask lanes = search.last ? Mask{3, 2, 1, 0} : Mask{0, 1, 2, 3};
  Record record{Splat(-INFINITY), lanes};
  Mask nans = {}, steps = lanes;
  const auto meet = [&](int64_t i, Mask at) {
    const Floats x = sign * Load(first + i * direction);
    nans |= x != x;
    record.Meet(x, at);
  };
  for (int64_t i = 0; i < last; i += kLanes, steps += kLanes) meet(i, steps);
  meet(last, lanes + last);
  if (Any(nans)) return Find(row, search);
  const Floats best = record.best;
  const float extreme = std::max(std::max(best[0], best[1]), std::max(best[2], best[3]));
  const Mask at = best == extreme ? record.at : Mask{} + kLastPosition;
  return Mirrored(std::min(std::min(at[0], at[1]), std::min(at[2], at[3])), row.length - 1, search);
}

// Searches neighbouring rows, with one in each lane. Returns how many, which is 0 if it met a NaN.
int64_t FindAcross(const Row<float>& first, int64_t rows, const Search& search, int32_t* found) {
  const float sign = search.largest ? 1 : -1;
  const int64_t vectors = first.length == 0 ? 0 : rows / kLanes, last = first.length - 1;
  Record records[kSearchedRows / kLanes];
  std::fill_n(records, vectors, Record{Splat(-INFINITY), {}});
  Mask nans = {};
  for (int32_t steps = 0; vectors > 0 && steps <= last; ++steps) {
    const float* from = first.data + Mirrored(steps, last, search) * first.step;
    // These lie too far apart for the processor to foresee.
    const float* next =
        first.data + Mirrored(std::min<int64_t>(steps + 1, last), last, search) * first.step;
    for (int64_t v = 0; v < vectors; ++v) {
      __builtin_prefetch(next + v * kLanes);
      const Floats x = sign * Load(from + v * kLanes);
      nans |= x != x;
      records[v].Meet(x, Mask{} + steps);
    }
  }
  if (Any(nans)) return 0;
  for (int64_t r = 0; r < vectors * kLanes; ++r)
    found[r] = Mirrored(records[r / kLanes].at[r % kLanes], last, search);
  return vectors * kLanes;
}

// An item is up to `kSearchedRows` neighbours along axis 1.
void ArgMax(const int64_t* arguments, int64_t item, std::byte*) {
  const auto& a = *reinterpret_cast<const Rows*>(arguments);
  const Search search{a.largest != 0, a.last != 0, a.skips_nan != 0};
  const int64_t tiles = (a.extent[1] - 1) / kSearchedRows + 1, apart = a.x.stride[1];
  const int64_t start = item % tiles * kSearchedRows, first = item / tiles * a.extent[1] + start;
  const int64_t rows = std::min<int64_t>(a.extent[1] - start, kSearchedRows);
  int32_t found[kSearchedRows];
  a.x.Visit([&]<class T>(const T* x) {
    x += Offset(a.x, a.extent, 1, first);
    const auto row = [&](int64_t r) { return Row<T>{x + r * apart, a.x.stride[0], a.extent[0]}; };
    if constexpr (std::is_same_v<T, float>) {
      for (int64_t r = apart == 1 ? FindAcross(row(0), rows, search, found) : 0; r < rows; ++r)
        found[r] = FindAlong(row(r), search);
    } else {
      for (int64_t r = 0; r < rows; ++r) found[r] = Find(row(r), search);
    }
  });
  int64_t* out = At<int64_t>(a.out.address) + Offset(a.out, a.extent, 1, first);
  for (int64_t r = 0; r < rows; ++r) out[r * a.out.stride[1]] = found[r];
}

// Puts the best `wanted` ranks first, with the worst of them last, and all in order if it `sorts`.
// Scores come in no order that a processor could predict, so no comparison is a branch.
template <class R>
void Order(R* ranks, int64_t count, int64_t wanted, bool sorts, int depth = 48) {
  constexpr int kFew = 12;
  while (count > kFew) {
    if (--depth < 0) {
      const auto better = [](const R& a, const R& b) { return b < a; };
      return std::partial_sort(ranks, ranks + std::min(wanted, count), ranks + count, better);
    }
    R *low = ranks, *middle = ranks + count / 2, *high = ranks + count - 1;
    if (*high < *low) std::swap(low, high);
    std::swap(*middle < *low ? *low : *high < *middle ? *high : *middle, ranks[count - 1]);
    const R pivot = ranks[count - 1];
    int64_t better = 0;
    for (int64_t i = 0; i < count - 1; ++i) {
      const R rank = ranks[i];
      ranks[i] = ranks[better];
      ranks[better] = rank;
      better += pivot < rank;
    }
    std::swap(ranks[better], ranks[count - 1]);
    if (better >= wanted) {
      count = better;
      continue;
    }
    if (sorts) Order(ranks, better, better, true, depth);
    ranks += better + 1;
    count -= better + 1;
    wanted -= better + 1;
    if (wanted == 0) return;
  }
  R few[kFew];
  std::copy_n(ranks, count, few);
  for (int i = 0; i < count; ++i) {
    int place = 0;
    for (int j = 0; j < count; ++j) place += few[i] < few[j];
    ranks[place] = few[i];
  }
}

constexpr int kStretch = 4 * kLanes;
static_assert(kSpareRanks >= 3 * kStretch);

// Whether none of a stretch of elements, times `sign`, is above `bar`.
template <class T>
bool AllBelow(const Row<T>& row, int64_t first, float sign, float bar) {
  if (!std::is_same_v<T, float> || row.step != 1 || first + kStretch > row.length) return false;
  const auto below = [&](int64_t v) { return sign * Load(row.data + first + v * kLanes) <= bar; };
  return !Any(~(below(0) & below(1) & below(2) & below(3)));
}

// Leaves in `best` up to `wanted` of the row's ranks in `range`, from the best on, and returns how
// many. Whenever it holds twice as many as it wants, it drops the worse half and raises the floor.
// No element that is `bar` or less is in the range.
template <class T, class R>
int64_t NextBest(const Row<T> row, bool largest, Between<R> range, float bar, int64_t wanted,
                 R* best) {
  using Key = decltype(KeyOf(row[0]));
  const Key flip = largest ? 0 : ~Key{};
  const float sign = largest ? 1 : -1;
  int64_t held = 0;
  for (int64_t first = 0; first < row.length; first += kStretch) {
    if (AllBelow(row, first, sign, bar)) continue;
    for (int64_t i = first, end = std::min(first + kStretch, row.length); i < end; ++i) {
      const R rank = best[held] = RankOf(KeyOf(row[i]) ^ flip, i);
      held += range.Holds(rank);
    }
    if (held < 2 * wanted + kStretch) continue;
    Order(best, held, wanted, false);
    held = wanted;
    range.floor = best[wanted - 1];
    bar = sign * row[PositionOf(range.floor)];
  }
  Order(best, held, wanted, true);
  return std::min(held, wanted);
}

// For a few of a short row, it is quicker to find the best and strike it out, again and again.
// Returns false for any other job, and for a row that is not all finite.
template <class T>
bool StrikeOut(const Rows& a, const Row<T>& row, int64_t* out) {
  constexpr int kMostRead = 1024, kFew = 8;
  if (std::is_integral_v<T> || a.count > kFew || std::max(a.count, 1LL) * row.length > kMostRead)
    return false;
  const float sign = a.largest ? 1 : -1;
  float left[kMostRead];
  for (int64_t i = 0; i < row.length; ++i) {
    left[i] = sign * row[i];
    if (!std::isfinite(left[i])) return false;
  }
  for (int64_t i = 0; i < a.count; ++i) {
    const int64_t found = FindAlong({left, 1, row.length}, {.largest = true});
    left[found] = -INFINITY;
    out[i * a.out.stride[0]] = found;
  }
  return true;
}

// An item is a row.
void TopK(const int64_t* arguments, int64_t item, std::byte* scratch) {
  const auto& a = *reinterpret_cast<const Rows*>(arguments);
  int64_t* out = At<int64_t>(a.out.address) + Offset(a.out, a.extent, 1, item);
  a.x.Visit([&]<class T>(const T* x) {
    const Row<T> row{x + Offset(a.x, a.extent, 1, item), a.x.stride[0], a.extent[0]};
    if (StrikeOut(a, row, out)) return;
    const auto range = AllRanks<decltype(KeyOf(row[0]))>();
    auto* best = reinterpret_cast<decltype(range.floor)*>(scratch);
    const int64_t found = NextBest(row, a.largest != 0, range, NAN, a.count, best);
    for (int64_t i = 0; i < found; ++i) out[i * a.out.stride[0]] = PositionOf(best[i]);
  });
}

// Calls `visit(index, run)` for the elements of a part, in runs along the last axis.
void ForEachRun(const NonZero& a, int64_t part, int64_t longest, const auto& visit) {
  const int64_t span = (a.elements - 1) / a.parts + 1;
  const int64_t end = std::min<int64_t>((part + 1) * span, a.elements);
  int64_t index[kAxes];
  for (int64_t axis = 0, rest = part * span; axis < kAxes; rest /= a.extent[axis++])
    index[axis] = rest % a.extent[axis];
  a.x.Visit([&]<class T>(const T* x) {
    for (int64_t next = part * span; next < end;) {
      const int64_t length = std::min<int64_t>({a.extent[0] - index[0], end - next, longest});
      const int64_t offset = std::inner_product(index, index + a.rank, a.x.stride, int64_t{0});
      visit(index, Row<T>{x + offset, a.x.stride[0], length});
      next += length;
      index[0] += length;
      for (int axis = 0; axis + 1 < a.rank && index[axis] == a.extent[axis]; ++index[++axis])
        index[axis] = 0;
    }
  });
}

void CountNonZero(const int64_t* arguments, int64_t part, std::byte*) {
  const auto& a = *reinterpret_cast<const NonZero*>(arguments);
  int64_t count = 0;
  ForEachRun(a, part, a.elements, [&](const int64_t*, const auto run) {
    int64_t in_run = 0;
    for (int64_t i = 0; i < run.length; ++i) in_run += run[i] != 0;
    count += in_run;
  });
  At<int64_t>(a.part_counts)[part] = count;
}

void WriteNonZero(const int64_t* arguments, int64_t part, std::byte*) {
  constexpr int kLongest = 1024;
  const auto& a = *reinterpret_cast<const NonZero*>(arguments);
  const int64_t* counts = At<int64_t>(a.part_counts);
  int64_t written = std::accumulate(counts, counts + part, int64_t{0});
  ForEachRun(a, part, kLongest, [&](const int64_t* index, const auto run) {
    int found[kLongest], count = 0;
    for (int i = 0; i < run.length; ++i) {
      found[count] = i;
      count += run[i] != 0;
    }
    for (int64_t axis = 0, step = a.out.stride[0]; axis < a.rank; ++axis) {
      int64_t* out =
          At<int64_t>(a.out.address) + written * step + (a.rank - 1 - axis) * a.out.stride[1];
      for (int i = 0; i < count; ++i) out[i * step] = index[axis] + (axis == 0 ? found[i] : 0);
    }
    written += count;
  });
  if (part == a.parts - 1) *At<int64_t>(a.total) = written;
}

// The boxes that a list has kept, with one in each lane.
class KeptBoxes {
 public:
  explicit KeptBoxes(std::byte* memory) : vectors_(reinterpret_cast<BoxOf<Floats>*>(memory)) {}

  int64_t size() const { return size_; }

  bool Hide(const Box& box, float iou) const {
    const BoxOf<Floats> all = InEachLane(box);
    for (int64_t v = 0; v * kLanes < size_; v += 2) {
      if (Any(Overlap(vectors_[v], all, iou) | Overlap(vectors_[v + 1], all, iou))) return true;
    }
    return false;
  }

  // Lanes that are not yet in use repeat a box.
  void Add(const Box& box) {
    BoxOf<Floats>* vector = vectors_ + size_ / kLanes;
    if (size_ % kBoxesInGroup == 0) vector[0] = vector[1] = InEachLane(box);
    const int lane = size_++ % kLanes;
    vector->left[lane] = box.left;
    vector->top[lane] = box.top;
    vector->right[lane] = box.right;
    vector->bottom[lane] = box.bottom;
    vector->area[lane] = box.area;
  }

 private:
  static_assert(kBoxesInGroup == 2 * kLanes);

  static BoxOf<Floats> InEachLane(const Box& box) {
    return {Splat(box.left), Splat(box.top), Splat(box.right), Splat(box.bottom), Splat(box.area)};
  }

  BoxOf<Floats>* vectors_;
  int64_t size_ = 0;
};

Box LoadBox(const Nms& a, int64_t image, int64_t position) {
  return a.boxes.Visit([&]<class T>(const T* boxes) {
    const Row<T> c{boxes + image * a.boxes.stride[0] + position * a.boxes.stride[1],
                   a.boxes.stride[2], 4};
    return MakeBox(static_cast<BoxFormat>(a.format), c[0], c[1], c[2], c[3]);
  });
}

// An item is a list. It sorts no more of its scores than it may need, and four times as many each
// time that they run out.
void Suppress(const int64_t* arguments, int64_t list, std::byte* scratch) {
  const auto& a = *reinterpret_cast<const Nms*>(arguments);
  const int64_t image = list / a.classes;
  const int64_t limit =
      a.most.address == 0 ? a.room : std::min<int64_t>(a.room, a.most.Load<int64_t>(0));
  const auto iou = a.iou.Load<float>(0);
  const float bar = a.threshold.address == 0 ? NAN : a.threshold.Load<float>(0);
  Between<Rank> range = a.threshold.address == 0 ? AllRanks<unsigned>() : Above(bar);
  KeptBoxes kept(scratch);
  auto* best = reinterpret_cast<Rank*>(scratch + (a.room + kBoxesInGroup) * sizeof(Box) / 8 * 8);
  int32_t* positions = At<int32_t>(a.kept) + list * a.room;
  for (int64_t wanted = 2 * std::max<int64_t>(limit, kStretch); kept.size() < limit; wanted *= 4) {
    const int64_t found = a.scores.Visit([&]<class T>(const T* scores) -> int64_t {
      scores += image * a.scores.stride[0] + list % a.classes * a.scores.stride[1];
      if constexpr (std::is_integral_v<T>) {
        return 0;
      } else {
        return NextBest<T>({scores, a.scores.stride[2], a.length}, true, range, bar, wanted, best);
      }
    });
    for (int64_t i = 0; i < found && kept.size() < limit; ++i) {
      const Box box = LoadBox(a, image, PositionOf(best[i]));
      if (kept.Hide(box, iou)) continue;
      positions[kept.size()] = PositionOf(best[i]);
      kept.Add(box);
    }
    if (found < wanted) break;
    range.ceiling = best[found - 1];
  }
  At<int32_t>(a.kept_counts)[list] = kept.size();
}

void PackKept(const int64_t* arguments, int64_t, std::byte*) {
  const auto& a = *reinterpret_cast<const Nms*>(arguments);
  int64_t written = 0;
  for (int64_t list = 0; list < a.lists; ++list) {
    const int64_t image = list / a.classes, label = list % a.classes;
    for (int32_t i = 0; i < At<int32_t>(a.kept_counts)[list]; ++i) {
      int64_t* row = At<int64_t>(a.out.address) + written++ * a.out.stride[0];
      row[0] = image;
      row[a.out.stride[1]] = label;
      row[2 * a.out.stride[1]] = At<int32_t>(a.kept)[list * a.room + i];
    }
  }
  *At<int64_t>(a.total) = written;
}

}  // namespace

HostKernels SelectionKernels() {
  return {{"arg_max", ArgMax},       {"top_k", TopK},   {"nonzero_count", CountNonZero},
          {"nonzero", WriteNonZero}, {"nms", Suppress}, {"nms_pack", PackKept}};
}

}  // namespace detfuse
