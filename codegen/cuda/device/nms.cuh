// `nms`. A block takes one class of one image, and its boxes from the best on, one for each thread.
// It tests them against the boxes that it has kept, and then against each other by bit masks. So it
// needs no mask in memory, and stops as soon as it has enough.
//
// `P` holds the constants:
//   T, Corner, kThreads   the types of the scores and of the boxes, and the size of a block
//   kOneList              whether the block can write the rows itself, with no launch to pack them
#pragma once

#include "codegen/cuda/device/ranking.cuh"

using NmsArguments = selection::NmsArguments<AnyTensor>;

template <class P>
struct Suppression {
  const NmsArguments& a;
  const typename P::Corner* corners;
  int* positions;  // Of the kept boxes.
  selection::Box* tile;
  u32* survivors;  // A mask for each warp.
  f32 iou;
  int limit, kept;

  DEVICE selection::Box BoxAt(int position) const {
    const auto at = [&](int i) {
      return Widen(corners[position * a.boxes.stride[1] + i * a.boxes.stride[2]]);
    };
    return MakeBox(static_cast<selection::BoxFormat>(a.format), at(0), at(1), at(2), at(3));
  }

  // Whether the box is `alive` and no kept box hides it.
  DEVICE bool Survives(const selection::Box& box, bool alive) const {
#pragma unroll 1
    for (u32 first = 0; first < kept && __syncthreads_or(alive); first += P::kThreads) {
      const int count = min(kept - first, P::kThreads);
      if (threadIdx.x < count) tile[threadIdx.x] = BoxAt(positions[first + threadIdx.x]);
      __syncthreads();
#pragma unroll 1
      for (int i = 0; alive && i < count; ++i) alive = !Overlap(tile[i], box, iou);
    }
    return alive;
  }

  // Which of these boxes of a warp overlap this one.
  DEVICE u32 Overlapping(int warp, u32 lanes, const selection::Box& box) const {
    u32 mask = 0;
#pragma unroll 1
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      mask |= static_cast<u32>(Overlap(tile[warp * 32 + lane], box, iou)) << lane;
    }
    return mask;
  }

  // The first `count` threads each have a box, in order.
  DEVICE void Consider(int position, int count) {
    const int own_warp = threadIdx.x / 32;
    const selection::Box box = BoxAt(position);
    bool alive = Survives(box, threadIdx.x < count);
    __syncthreads();
    tile[threadIdx.x] = box;
    __syncwarp();
    const u32 rivals = __ballot_sync(~0u, alive) & EarlierLanes();
    const u32 hiders = Overlapping(own_warp, alive ? rivals : 0, box);
#pragma unroll 1
    for (int warp = 0; warp * 32 < count && kept < limit; ++warp) {
      if (warp == own_warp) {
        // Each round settles at least one more lane, and usually all.
        u32 mask = 0, before;
        do {
          before = mask;
          mask = __ballot_sync(~0u, alive && (hiders & before) == 0);
        } while (mask != before);
        const u32 place = kept + __popc(mask & EarlierLanes());
        if ((mask >> threadIdx.x % 32 & 1) != 0 && place < limit) positions[place] = position;
        if (threadIdx.x % 32 == 0) survivors[warp] = mask;
      }
      __syncthreads();
      kept += min(__popc(survivors[warp]), limit - kept);
      if (own_warp > warp && alive) alive = Overlapping(warp, survivors[warp], box) == 0;
    }
  }
};

template <class P>
DEVICE void WriteRows(const NmsArguments& a, i64 first, int count) {
  const u32 image = blockIdx.x / static_cast<u32>(a.classes),
            label = blockIdx.x - image * a.classes;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < count; i += P::kThreads) {
    i64* row = Global<i64>(a.out.address) + (first + i) * a.out.stride[0];
    row[0] = image;
    row[a.out.stride[1]] = label;
    row[2 * a.out.stride[1]] = Global<int>(a.kept)[blockIdx.x * a.room + i];
  }
  if (threadIdx.x == 0 && blockIdx.x == a.lists - 1) *Global<i64>(a.total) = first + count;
}

template <class P>
DEVICE void Suppress(const NmsArguments& a) {
  using Best = Leaders<P::kThreads, selection::Rank>;
  __shared__ typename Best::Memory memory;
  __shared__ selection::Box tile[P::kThreads];
  __shared__ u32 survivors[P::kThreads / 32];
  const u32 image = blockIdx.x / static_cast<u32>(a.classes),
            label = blockIdx.x - image * a.classes;
  const auto* scores = Global<const typename P::T>(a.scores.address) + image * a.scores.stride[0] +
                       label * a.scores.stride[1];
  const i64 most = a.most.address == 0 ? a.room : min(max(a.most.Load<i64>(0), 0LL), a.room);
  Suppression<P> list{a,
                      Global<const typename P::Corner>(a.boxes.address) + image * a.boxes.stride[0],
                      Global<int>(a.kept) + blockIdx.x * a.room,
                      tile,
                      survivors,
                      a.iou.Load<f32>(0),
                      static_cast<int>(most),
                      0};
  Best best{memory.ranks, a.threshold.address == 0 ? selection::AllRanks<u32>()
                                                   : selection::Above(a.threshold.Load<f32>(0))};
#pragma unroll 1
  for (int found = Best::kChunk; found == Best::kChunk && list.kept < list.limit;) {
    found = best.Next(a.length, Best::kChunk, [&](u32 i) {
      return selection::RankOf(KeyAt(scores + i * a.scores.stride[2]), i);
    });
#pragma unroll 1
    for (int first = 0; first < found && list.kept < list.limit; first += P::kThreads) {
      const int own = min(first + static_cast<int>(threadIdx.x), found - 1);
      list.Consider(selection::PositionOf(best.ranks[own]), min(found - first, P::kThreads));
    }
  }
  if constexpr (P::kOneList) {
    WriteRows<P>(a, 0, list.kept);
  } else if (threadIdx.x == 0) {
    Global<int>(a.kept_counts)[blockIdx.x] = list.kept;
  }
}

template <class P>
DEVICE void PackKept(const NmsArguments& a) {
  const int* counts = Global<const int>(a.kept_counts);
  WriteRows<P>(a, SumBefore<P::kThreads>(counts), counts[blockIdx.x]);
}
