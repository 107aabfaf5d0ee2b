// The order of scores and the overlap of boxes. The interpreter and the kernels of both back ends
// all compile this text, so they agree on every tie.
#pragma once

#include "runtime/device/portable.cuh"

namespace selection {

// A key is an unsigned number that rises with its value. Both zeros have one key, and every NaN
// has the greatest.
PORTABLE unsigned KeyOf(float x) {
#ifdef __CUDACC__
  const unsigned bits = __float_as_uint(x);
#else
  const unsigned bits = __builtin_bit_cast(unsigned, x);
#endif
  const unsigned size = bits & 0x7fffffff;
  return size > 0x7f800000 ? ~0u : 0x80000000 + (bits == size ? size : -size);
}
PORTABLE unsigned KeyOf(int x) { return static_cast<unsigned>(x) ^ 0x80000000; }
PORTABLE unsigned long long KeyOf(long long x) {
  return static_cast<unsigned long long>(x) ^ 1ull << 63;
}

// A rank orders elements by their keys, and those with one key by falling position. No element has
// the rank `{}`, and position -1 outranks them all.
using Rank = unsigned long long;
struct WideRank {
  unsigned long long key;
  unsigned place;

  PORTABLE bool operator<(const WideRank& other) const {
    return key < other.key || (key == other.key && place < other.place);
  }
};

constexpr int kLastPosition = 0x7fffffff;  // No element has it.

PORTABLE Rank RankOf(unsigned key, int position) {
  return Rank{key} << 32 | (unsigned{kLastPosition} - position);
}
PORTABLE WideRank RankOf(unsigned long long key, int position) {
  return {key, unsigned{kLastPosition} - position};
}
PORTABLE int PositionOf(Rank rank) { return kLastPosition - static_cast<unsigned>(rank); }
PORTABLE int PositionOf(WideRank rank) { return kLastPosition - rank.place; }

// The ranks that lie strictly between two.
template <class R>
struct Between {
  R floor, ceiling;

  // 1 or 0, with no branch.
  PORTABLE int Holds(const R& rank) const { return int{floor < rank} & int{rank < ceiling}; }
};

template <class Key>
PORTABLE auto AllRanks() {
  using R = decltype(RankOf(Key{}, 0));
  return Between<R>{{}, RankOf(~Key{}, -1)};
}

// The ranks of the scores that are above the threshold. NaN is above nothing, and nothing above it.
PORTABLE Between<Rank> Above(float threshold) {
  return {RankOf(KeyOf(threshold), -1), RankOf(~0u, kLastPosition)};
}

// What `arg_max` looks for.
struct Search {
  bool largest, last, skips_nan;

  // Whether `x` takes the place of `best`, which comes before it.
  template <class T>
  PORTABLE bool Replaces(T x, T best) const {
    if (x != x) return !skips_nan && (last || best == best);
    return (largest ? x > best : x < best) || (last && x == best);
  }
};

enum class BoxFormat {
  kCorners,  // Any two opposite corners.
  kOrdered,  // The lower corner and then the upper. A box that is inside out overlaps nothing.
  kCentres,  // The centre and then the sides. A box with a negative side overlaps nothing.
};

// The arithmetic treats both axes alike, so either may come first. `F` is a float or, on the CPU, a
// vector of them.
template <class F>
struct BoxOf {
  F left, top, right, bottom, area;
};
using Box = BoxOf<float>;

PORTABLE Box MakeBox(BoxFormat format, float a, float b, float c, float d) {
  Box box{a, b, c, d, 0};
  if (format == BoxFormat::kCentres) {
    box = {a - Times(c, 0.5f), b - Times(d, 0.5f), a + Times(c, 0.5f), b + Times(d, 0.5f), 0};
  } else if (format == BoxFormat::kCorners) {
    box = {a > c ? c : a, b > d ? d : b, a > c ? a : c, b > d ? b : d, 0};
  }
  box.area = Times(box.right - box.left, box.bottom - box.top);
  return box;
}

// The length that two intervals share.
template <class F>
PORTABLE F Shared(F low, F high, F other_low, F other_high) {
  const F length = (high < other_high ? high : other_high) - (low > other_low ? low : other_low);
  return length > 0 ? length : 0;
}

// Whether their IoU is above the threshold. It never is if either has a NaN, since its area then is
// NaN too.
template <class F>
PORTABLE auto Overlap(const BoxOf<F>& a, const BoxOf<F>& b, float threshold) {
  const F width = Shared(a.left, a.right, b.left, b.right),
          height = Shared(a.top, a.bottom, b.top, b.bottom);
#ifdef __CUDACC__
  const F both = Times(width, height);
  if (both == 0 && threshold >= 0) return false;  // Spares most pairs the division.
#else
  const F both = width * height;
#endif
  return both / (a.area + b.area - both) > threshold;
}

}  // namespace selection
