// Fused RoIAlign. A block pools some rows of bins of one box. A few threads read the box and list
// the taps of each row and column once, in shared memory. Each thread then uses them for a vector
// of channels, down one column of bins. A rotated box, or one of RoIPool, has no such lists: one
// thread places it on its map, as a `P::Region`, and each thread finds its own bin's pixels.
//
// `P` holds the constants: kBinsY, kBinsX, kRatio, kAligned, kMode, kMethod, kPositionSensitive,
// kThreads, kMostRows of bins in a block, and kLanes, with kWholeRuns if the channels divide by the
// lanes. If kPatch is not 0, only that many neighbouring threads share a bin. A warp then spans the
// columns along which an NCHW result is stored, either at once or, with kExchange, after an
// exchange. kWarpHasOneBin says that the threads of a warp always share their bin.
#pragma once

#include "codegen/cuda/device/access.cuh"
#include "runtime/device/roi_regions.cuh"

// An average of bilinear samples is a weighted sum of pixels, and a pixel's weight is the product
// of one for its row and one for its column. These are the rows or columns of one bin, each once.
template <class P>
struct Taps {
  static constexpr bool kAlwaysFit = P::kRatio > 0 && P::kRatio <= 16;
  static constexpr int kMost = kAlwaysFit ? (P::kRatio + 1) / 2 * 4 : 32;
  struct alignas(16) Tap {
    i64 bytes;  // A row's and a column's add up to the pixel's address.
    f32 weight;
    int at;
  };

  Tap taps[kMost];
  int count;  // 0 or at least 2, as a sample has two. Past kMost if they do not fit.

  // In one load.
  DEVICE Tap operator[](int i) const {
    union {
      uint4 bits;
      Tap tap;
    } whole{*reinterpret_cast<const uint4*>(&taps[i])};
    return whole.tap;
  }

  // Samples move one way, so a pixel that they share is one of the last two, which stay in
  // registers. A weight of 0 stays apart from others, since it makes NaN of an infinity.
  DEVICE void Fill(const roi::Axis& axis, int bin, i64 start, i64 pitch, f32 share) {
    asm("" : "+l"(start), "+l"(pitch), "+f"(share));  // Or each tap works them out again.
    Tap before{0, 0, -1}, last = before;
    int listed = 0;
    const auto close = [&](int i, Tap tap) {
      if (i >= 0 && i < kMost)
        taps[i] = {start + static_cast<u32>(tap.at) * pitch, tap.weight * share, tap.at};
    };
    const auto add = [&](int at, f32 weight) {
      const auto joins = [&](Tap tap) {
        return (tap.at == at) & ((tap.weight == 0) == (weight == 0));
      };
      if (joins(last)) {
        last.weight += weight;
      } else if (joins(before)) {
        before.weight += weight;
      } else {
        close(listed++ - 2, before);
        before = last;
        last = {0, weight, at};
      }
    };
    const roi::Range range = axis.Visited(bin);
#pragma unroll(kMost == 4 ? 2 : 1)
    for (int i = 0; i < range.count && (kAlwaysFit || listed <= kMost); ++i) {
      const auto [low, high, weight] = axis.At(bin, range.first + i);
      if (low < 0) continue;
      const bool back = axis.bin < 0;
      add(back ? +high : +low, back ? weight : 1 - weight);
      add(back ? +low : +high, back ? 1 - weight : weight);
    }
    close(listed - 2, before);
    close(listed - 1, last);
    count = listed;
  }
};

// Adds the columns from `first` on, of which there are at least kLeast and at most kMost, row by
// row. A row's loads are in flight together.
template <class T, int kLeast, int kMost, class P>
DEVICE void SumColumns(const Taps<P>& rows, const Taps<P>& columns, int first, i64 channel_bytes,
                       int count, f32 (&run)[P::kLanes]) {
  const int height = rows.count, width = columns.count - first;
  typename Taps<P>::Tap across[kMost];
#pragma unroll
  for (int j = 0; j < kMost; ++j) {
    across[j] = columns[first + j];
    across[j].bytes += channel_bytes;
  }
#pragma unroll(Taps<P>::kMost == 4 ? 4 : 1)
  for (int i = 0; i < Taps<P>::kMost; ++i) {
    if (i > 0 && i >= height) break;
    const typename Taps<P>::Tap down = rows[i];
    Vector<T, P::kLanes> pixels[kMost];
#pragma unroll
    for (int j = 0; j < kMost; ++j) {
      const T* pixel = Global<const T>(down.bytes + across[j].bytes);
      if (j < kLeast || j < width) pixels[j] = LoadVector<P::kLanes>(pixel, count);
    }
#pragma unroll
    for (int j = 0; j < kMost; ++j) {
      if (j >= kLeast && j >= width) break;
      const f32 weight = down.weight * across[j].weight;
#pragma unroll
      for (int l = 0; l < P::kLanes; ++l) run[l] += weight * pixels[j].Wide(l);
    }
  }
}

// A warp that has one bin takes a loop for its width, with no test inside.
template <class T, class P>
DEVICE void SumTaps(const Taps<P>& rows, const Taps<P>& columns, i64 channel_bytes, int count,
                    f32 (&run)[P::kLanes]) {
  constexpr bool kOnce = Taps<P>::kMost == 4;
  constexpr int kLeast = kOnce ? 2 : 1;
  if (rows.count == 0) return;
#pragma unroll 1
  for (int first = 0; first < columns.count; first += 4) {
    const int width = columns.count - first;
    if (!P::kWarpHasOneBin) {
      SumColumns<T, kLeast, 4>(rows, columns, first, channel_bytes, count, run);
    } else if (width >= 4) {
      SumColumns<T, 4, 4>(rows, columns, first, channel_bytes, count, run);
    } else if (width == 3) {
      SumColumns<T, 3, 3>(rows, columns, first, channel_bytes, count, run);
    } else {
      SumColumns<T, kLeast, 2>(rows, columns, first, channel_bytes, count, run);
    }
    if (kOnce) break;
  }
}

// Sample by sample, for the max modes and for bins with more taps than fit.
template <class P, class T>
DEVICE void PoolSamples(const Map<T>& map, int channel, const roi::Axis& y, const roi::Axis& x,
                        int py, int px, int count, f32 (&run)[P::kLanes]) {
  constexpr roi::Mode kMode = static_cast<roi::Mode>(P::kMode);
  const roi::Range rows = y.Visited(py), columns = x.Visited(px);
  roi::Pool<f32> pools[P::kLanes];
#pragma unroll
  for (auto& pool : pools) pool.Start(kMode, roi::Skips(rows, y.samples, columns, x.samples));
#pragma unroll 1
  for (int i = 0; i < rows.count; ++i) {
    const roi::Sample sy = y.At(py, rows.first + i);
#pragma unroll 1
    for (int j = 0; j < columns.count; ++j) {
      const roi::Sample sx = x.At(px, columns.first + j);
      if (sy.low < 0 || sx.low < 0) {
#pragma unroll
        for (auto& pool : pools) pool.AddOutside(kMode);
        continue;
      }
      f32 corners[4][P::kLanes];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        Load<P::kLanes>(map.At(0, channel, k / 2 ? sy.high : sy.low, k % 2 ? sx.high : sx.low),
                        map.stride[1], count, corners[k]);
      }
#pragma unroll
      for (int l = 0; l < P::kLanes; ++l) {
        pools[l].Add(kMode, sy, sx, corners[0][l], corners[1][l], corners[2][l], corners[3][l]);
      }
    }
  }
#pragma unroll
  for (int l = 0; l < P::kLanes; ++l)
    run[l] = pools[l].value * roi::Share(kMode, y.samples, x.samples);
}

struct Box {
  roi::Box numbers;
  i64 image;
};

template <int kLength, class B, class I>
DEVICE Box LoadBox(const Map<B>& boxes, const Map<I>& batch, int r) {
  Box box;
  Load<1>(boxes.At(r, 0, 0, 0), boxes.stride[1], kLength, box.numbers);
  box.image = Narrow<i64>(Widen(*batch.At(r, 0, 0, 0)));
  return box;
}

template <class T>
struct Level {
  Map<T> map;
  int height, width;
  f32 scale, angle_scale;
};

// What a block knows of its box.
template <class P, class T>
struct SharedBox {
  static constexpr roi::Mode kMode = static_cast<roi::Mode>(P::kMode);
  static constexpr roi::Method kMethod = static_cast<roi::Method>(P::kMethod);
  static constexpr bool kUpright = kMethod == roi::Method::kUpright;
  static constexpr bool kSeparable = kUpright && kMode == roi::Mode::kAverage;
  static constexpr bool kOnlyTaps = kSeparable && Taps<P>::kAlwaysFit;

  struct alignas(16) Part {
    int r, top, rows;  // The box, and the block's rows of bins.
  } part;
  Map<T> map;  // Of the box's image.
  union {
    typename P::Region region;
  };
  Taps<P> taps[kSeparable ? P::kBinsX + P::kMostRows : 1];  // The columns, and then the rows.

  DEVICE SharedBox() {}

  // Every thread that has a row or a column to list calls this.
  template <class Locate>
  DEVICE void Fill(const Locate& locate, int images, u32 parts, int rows, u32* invalid_boxes) {
    const int r = blockIdx.x / parts, top = blockIdx.x % parts * rows;
    rows = min(rows, P::kBinsY - top);
    Box box;
    Level<T> level;
    locate(r, box, level);
    if (roi::IsValid(box.numbers, box.image, images)) {
      level.map.data += box.image * level.map.stride[0];
    } else {
      if (top == 0 && threadIdx.x == 0) atomicAdd(invalid_boxes, 1);
      level.height = 0;  // Every sample is then off the map.
    }
    const roi::Settings settings{P::kBinsY,   P::kBinsX, level.scale, P::kRatio,
                                 P::kAligned, kMode,     kMethod,     level.angle_scale};
    const typename P::Region placed(box.numbers, level.height, level.width, settings);
    if (threadIdx.x == 0) {
      part = {r, top, rows};
      if (!kOnlyTaps || P::kLanes == 1) {
        map = level.map;
        region = placed;
      }
    }
    if constexpr (kSeparable) ListTaps(placed.y, placed.x, level, top, rows);
  }

  DEVICE void ListTaps(const roi::Axis& y, const roi::Axis& x, const Level<T>& level, int top,
                       int rows) {
    const f32 share = roi::Share(kMode, y.samples, x.samples);
#pragma unroll 1
    for (int i = threadIdx.x; i < P::kBinsX + rows; i += P::kThreads) {
      const bool row = i >= P::kBinsX;
      const roi::Axis axis = row ? y : x;
      const i64 start = row ? reinterpret_cast<i64>(level.map.data) : 0;
      const i64 pitch = (row ? +level.map.stride[2] : +level.map.stride[3]) * i64{sizeof(T)};
      taps[i].Fill(axis, row ? top + i - P::kBinsX : i, start, pitch, row ? share : 1);
    }
  }

  // The bin in column `px` of the block's row `row`.
  DEVICE void Pool(int row, int px, int channel, int count, f32 (&run)[P::kLanes]) const {
    if constexpr (kSeparable) {
      const Taps<P>&down = taps[P::kBinsX + row], &across = taps[px];
      if (kOnlyTaps || max(down.count, across.count) <= Taps<P>::kMost) {
        const i64 step = P::kLanes > 1 ? 1 : map.stride[1];
        return SumTaps<T>(down, across, channel * step * i64{sizeof(T)}, count, run);
      }
    }
    if constexpr (kUpright) {
      PoolSamples<P>(map, channel, region.y, region.x, part.top + row, px, count, run);
    } else {
      const auto read = [&](int y, int x) {
        f32 pixel[P::kLanes];
        Load<P::kLanes>(map.At(0, channel, y, x), map.stride[1], count, pixel);
        return [=](int l) { return pixel[l]; };
      };
      region.PoolBin(part.top + row, px, read, P::kLanes, run);
    }
  }
};

// Warp w comes with 32 vectors of column w. Thread t leaves with vector t / kBinsX of column
// t % kBinsX, and with its coordinate in `at`.
template <class P>
DEVICE void Exchange(f32 (&run)[P::kLanes], int (&at)[4]) {
  constexpr int kPitch = P::kBinsX | 1;  // An odd one spreads a warp's stores over the banks.
  __shared__ float4 quads[P::kLanes / 4][32 * kPitch];
  // This adds 0. Without it, all that follows from t is worked out before the sums, and spills.
  const u32 t = threadIdx.x + (at[2] >> 31);
  at[1] = (at[1] & -(32 * P::kLanes)) + t / P::kBinsX * P::kLanes;
  at[3] = t % P::kBinsX;
  __syncthreads();  // The last exchange has been read.
#pragma unroll
  for (int l = 0; l < P::kLanes; l += 4)
    quads[l / 4][t % 32 * kPitch + t / 32] = {run[l], run[l + 1], run[l + 2], run[l + 3]};
  __syncthreads();  // This one has been written.
#pragma unroll
  for (int l = 0; l < P::kLanes; l += 4) {
    const float4 quad = quads[l / 4][t + t / P::kBinsX * (kPitch - P::kBinsX)];
    run[l] = quad.x, run[l + 1] = quad.y, run[l + 2] = quad.z, run[l + 3] = quad.w;
  }
}

// Each box has `parts` blocks, of `rows` rows of bins. `locate(r, box, level)` finds box `r` and
// its map. `epilogue(i, count, run)` gets `count` channels, from coordinate `i` on.
template <class P, class T, class Locate, class Epilogue>
DEVICE void FusedRoiAlign(const Locate& locate, int images, int channels, int parts, int rows,
                          u32* invalid_boxes, const Epilogue& epilogue) {
  using Shared = SharedBox<P, T>;
  __shared__ Shared box;
  if (threadIdx.x < (Shared::kSeparable ? P::kBinsX + P::kMostRows : 1))
    box.Fill(locate, images, parts, rows, invalid_boxes);
  __syncthreads();  // The box is known.

  const u32 runs = (static_cast<u32>(channels) + P::kLanes - 1) / P::kLanes;
  const u32 patch = P::kPatch != 0 ? P::kPatch : runs;
  const u32 items = (runs + patch - 1) / patch * patch * P::kBinsX;
#pragma unroll 1
  for (u32 done = 0; done < items; done += P::kThreads) {
    const u32 item = done + threadIdx.x;
    const u32 patches = P::kPatch == 0 ? 0 : (P::kExchange ? done : item) / patch / P::kBinsX;
    const u32 vector = patches * patch + item % patch;
    if ((items % P::kThreads != 0 && item >= items) || (runs % patch != 0 && vector >= runs))
      continue;
    const int px = item / patch - patches * P::kBinsX, first = vector * P::kLanes;
    const int count = P::kWholeRuns ? P::kLanes : min(P::kLanes, channels - first);
    int row = 0;
#pragma unroll 1
    do {
      const int channel =
          P::kPositionSensitive ? (first * P::kBinsY + box.part.top + row) * P::kBinsX + px : first;
      f32 run[P::kLanes] = {};
      box.Pool(row, px, channel, count, run);
      int at[4] = {box.part.r, first, box.part.top + row, px};
      if constexpr (P::kExchange) Exchange<P>(run, at);
#pragma unroll
      for (int& i : at) i &= 0x7fffffff;  // Without a sign, they make for shorter addresses.
      epilogue(at, count, run);
    } while (++row < box.part.rows);
  }
}
