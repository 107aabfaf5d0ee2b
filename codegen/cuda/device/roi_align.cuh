// Fused RoIAlign. A block pools one row of bins of one box. It works out the sample positions
// once, in shared memory, and each thread then uses them for a vector of channels.
//
// `P` holds the constants: kBinsY, kBinsX, kRatio, kAligned, kMode, kPositionSensitive and kLanes,
// with kWholeRuns if the channels divide by the lanes. If kPatch is not 0, only that many
// neighbouring threads share a bin, so that a warp also spans the columns along which an NCHW
// result is stored.
#pragma once

#include "codegen/cuda/device/access.cuh"
#include "ops/device/roi_sampling.cuh"

template <class P>
struct SampleTable {
  // A bin's later samples, which only very large boxes have, are worked out where they are used.
  static constexpr int kDepth = P::kRatio > 0 && P::kRatio < 16 ? P::kRatio : 16;
  roi::Sample samples[P::kBinsX + 1][kDepth];  // For each column of bins, and then for the row.

  DEVICE void Fill(const roi::Axis& y, const roi::Axis& x, int py) {
    for (int entry = threadIdx.x; entry < (P::kBinsX + 1) * kDepth; entry += blockDim.x) {
      const int bin = entry / kDepth, i = entry % kDepth;
      const roi::Axis axis = bin == P::kBinsX ? y : x;
      const int p = bin == P::kBinsX ? py : bin;
      samples[bin][i] = axis.At(p, axis.Visited(p).first + i);
    }
  }

  DEVICE roi::Sample Get(int bin, const roi::Axis& axis, int p, roi::Range range, int i) const {
    return P::kRatio == kDepth || i < kDepth ? samples[bin][i] : axis.At(p, range.first + i);
  }
};

template <class P, class T>
DEVICE void PoolChannels(const SampleTable<P>& table, const Map<T>& map, const roi::Axis& y,
                         const roi::Axis& x, const int (&at)[4], int count, f32 (&run)[P::kLanes]) {
  constexpr roi::Mode kMode = static_cast<roi::Mode>(P::kMode);
  const int channel =
      P::kPositionSensitive ? (at[1] * P::kBinsY + at[2]) * P::kBinsX + at[3] : at[1];
  const roi::Range rows = y.Visited(at[2]), columns = x.Visited(at[3]);
  roi::Pool<f32> pools[P::kLanes];
#pragma unroll
  for (auto& pool : pools) pool.Start(kMode, roi::Skips(rows, y.samples, columns, x.samples));
  for (int i = 0; i < rows.count; ++i) {
    const roi::Sample sy = table.Get(P::kBinsX, y, at[2], rows, i);
    for (int j = 0; j < columns.count; ++j) {
      const roi::Sample sx = table.Get(at[3], x, at[3], columns, j);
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
  const f32 share = roi::Share(kMode, y.samples, x.samples);
#pragma unroll
  for (int l = 0; l < P::kLanes; ++l) run[l] = pools[l].value * share;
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
  __shared__ SampleTable<P> table;
  table.Fill(y, x, py);
  __syncthreads();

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
    if (valid) PoolChannels(table, map, y, x, at, count, run);
    epilogue(at, count, run);
  }
}
