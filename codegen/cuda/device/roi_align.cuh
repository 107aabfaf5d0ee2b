// Fused RoIAlign. A block pools one row of bins of one box. It works out each bin's taps
// once, in shared memory, and each thread then uses them for a vector of channels.
//
// `P` holds the constants: kBinsY, kBinsX, kRatio, kAligned, kMode, kPositionSensitive and kLanes,
// with kWholeRuns if the channels divide by the lanes. If kPatch is not 0, only that many
// neighbouring threads share a bin, so that a warp also spans the columns along which an NCHW
// result is stored.
#pragma once

#include "codegen/cuda/device/access.cuh"
#include "runtime/device/roi_sampling.cuh"

// An average of bilinear samples is a weighted sum of pixels, and a pixel's weight is the product
// of one for its row and one for its column. These are the rows or columns of one bin, each once.
template <class P>
struct Taps {
  static constexpr bool kAlwaysFit = P::kRatio > 0 && P::kRatio <= 16;
  static constexpr int kMost = kAlwaysFit ? (P::kRatio + 1) / 2 * 4 : 32;
  struct alignas(8) Tap {
    int at;
    f32 weight;
  };

  Tap taps[kMost];
  int count;  // Past kMost if they do not fit.

  // Samples move one way, so a pixel that they share is one of the last two. A weight of 0 stays
  // apart from others, since it makes NaN of an infinity.
  DEVICE void Add(int at, f32 weight) {
    for (int i = count - 1; i >= 0 && i >= count - 2; --i) {
      if (taps[i].at != at || (taps[i].weight == 0) != (weight == 0)) continue;
      taps[i].weight += weight;
      return;
    }
    if (count++ < kMost) taps[count - 1] = {at, weight};
  }

  DEVICE void Fill(const roi::Axis& axis, int bin) {
    count = 0;
    const roi::Range range = axis.Visited(bin);
#pragma unroll 1
    for (int i = 0; i < 2 * range.count && count <= kMost; ++i) {
      const roi::Sample sample = axis.At(bin, range.first + i / 2);
      const bool high = i % 2 != (axis.bin < 0);
      if (sample.low >= 0)
        Add(high ? sample.high : sample.low, high ? sample.weight : 1 - sample.weight);
    }
  }
};

// A guard keeps the bytes between columns within 32 bits, which saves registers.
template <class P, class T>
DEVICE void SumTaps(const Taps<P>& rows, const Taps<P>& columns, const Map<T>& map, int channel,
                    int count, f32 (&run)[P::kLanes]) {
  constexpr int kAtOnce = 4;  // Loads in flight.
  const int height = rows.count, width = columns.count, pitch = map.stride[3] * sizeof(T);
#pragma unroll 1
  for (int first = 0; first < (Taps<P>::kMost == kAtOnce ? 1 : width); first += kAtOnce) {
    typename Taps<P>::Tap across[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) across[j] = columns.taps[first + j];
#pragma unroll 1
    for (int i = 0; i < height; ++i) {
      const typename Taps<P>::Tap down = rows.taps[i];
      const char* row = reinterpret_cast<const char*>(map.At(0, channel, down.at, 0));
      Vector<T, P::kLanes> pixels[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const auto* pixel = reinterpret_cast<const T*>(row + i64{across[j].at} * pitch);
        if (first + j < width) pixels[j] = LoadVector<P::kLanes>(pixel, count);
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (first + j >= width) break;
        const f32 weight = down.weight * across[j].weight;
#pragma unroll
        for (int l = 0; l < P::kLanes; ++l) run[l] += weight * pixels[j].Wide(l);
      }
    }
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
  for (int l = 0; l < P::kLanes; ++l) run[l] = pools[l].value;
}

struct Box {
  f32 corners[4];
  i64 image;
};

template <class B, class I>
DEVICE Box LoadBox(const Map<B>& boxes, const Map<I>& batch, int r) {
  Box box;
  Load<1>(boxes.At(r, 0, 0, 0), boxes.stride[1], 4, box.corners);
  box.image = Narrow<i64>(Widen(*batch.At(r, 0, 0, 0)));
  return box;
}

template <class T>
struct Level {
  Map<T> map;
  int height, width;
  f32 scale;
};

// Pools box `r`. `epilogue(i, count, run)` gets `count` channels, from coordinate `i` on.
template <class P, class T, class Epilogue>
DEVICE void FusedRoiAlign(int r, const Box& box, const Level<T>& level, int images, int channels,
                          u32* invalid_boxes, const Epilogue& epilogue) {
  const int py = blockIdx.x % P::kBinsY;
  const bool valid = roi::IsValid(box.corners, box.image, images);
  if (!valid && py == 0 && threadIdx.x == 0) atomicAdd(invalid_boxes, 1);
  Map<T> map = level.map;
  if (valid) map.data += box.image * map.stride[0];

  const roi::Settings settings{P::kBinsY, P::kBinsX, level.scale, P::kRatio, P::kAligned};
  const roi::Axis y(box.corners[1], box.corners[3], P::kBinsY, level.height, settings);
  const roi::Axis x(box.corners[0], box.corners[2], P::kBinsX, level.width, settings);
  constexpr roi::Mode kMode = static_cast<roi::Mode>(P::kMode);
  constexpr bool kSeparable = kMode == roi::Mode::kAverage;
  __shared__ Taps<P> taps[P::kBinsX + 1];  // For each column of bins, and then for the row.
  for (int bin = threadIdx.x; kSeparable && bin <= P::kBinsX; bin += blockDim.x) {
    const bool row = bin == P::kBinsX;
    const roi::Axis axis = row ? y : x;
    taps[bin].Fill(axis, row ? py : bin);
  }
  __syncthreads();
  const f32 share = roi::Share(kMode, y.samples, x.samples);

  const u32 runs = (static_cast<u32>(channels) + P::kLanes - 1) / P::kLanes;
  const u32 patch = P::kPatch != 0 ? P::kPatch : runs;
#pragma unroll 1
  for (u32 item = threadIdx.x; item < (runs + patch - 1) / patch * patch * P::kBinsX;
       item += blockDim.x) {
    const u32 vector = item / patch / P::kBinsX * patch + item % patch;
    if (vector >= runs) continue;
    const int at[4] = {r, static_cast<int>(vector * P::kLanes), py,
                       static_cast<int>(item / patch % P::kBinsX)};
    const int count = P::kWholeRuns ? P::kLanes : min(P::kLanes, channels - at[1]);
    f32 run[P::kLanes] = {};
    const int channel =
        P::kPositionSensitive ? (at[1] * P::kBinsY + py) * P::kBinsX + at[3] : at[1];
    const Taps<P>&rows = taps[P::kBinsX], &columns = taps[at[3]];
    if (valid && kSeparable &&
        (Taps<P>::kAlwaysFit || max(rows.count, columns.count) <= Taps<P>::kMost)) {
      SumTaps(rows, columns, map, channel, count, run);
    } else if (valid) {
      PoolSamples<P>(map, channel, y, x, py, at[3], count, run);
    }
#pragma unroll
    for (f32& value : run) value *= share;
    epilogue(at, count, run);
  }
}
