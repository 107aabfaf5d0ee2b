// `arg_max` and `top_k`. No two elements have one rank, so results follow from the ranks alone.
//
// `P` holds the constants:
//   T, kRank, kThreads   the operand's type and how many axes it has, and the size of a block
//   kTeam                for `arg_max`, how many threads share a row
//   kRowsFastest         whether neighbouring threads take neighbouring rows, rather than elements
#pragma once

#include "codegen/cuda/device/block_count.cuh"
#include "ops/device/any_tensor.cuh"
#include "runtime/device/selection.cuh"
#include "runtime/device/selection_arguments.cuh"

using RowArguments = selection::RowArguments<AnyTensor>;

template <class T>
DEVICE auto KeyAt(const T* element) {
  if constexpr (kSame<decltype(Widen(*element)), f32> || kSame<T, i64>) {
    return selection::KeyOf(Widen(*element));
  } else {
    return selection::KeyOf(static_cast<i32>(*element));
  }
}

// A bitonic sort, from the best on, in which every exchange goes the same way. So it can leave out
// those with a rank past the end.
template <int kThreads, class R>
DEVICE void SortRanks(R* ranks, int count) {
#pragma unroll 1
  for (int half = 1; half < count; half *= 2) {
#pragma unroll 1
    for (int gap = half; gap > 0; gap /= 2) {
#pragma unroll 1
      for (int pair = threadIdx.x;; pair += kThreads) {
        const int i = 2 * pair - (pair & (gap - 1)), j = i ^ (gap == half ? 2 * gap - 1 : gap);
        if (i >= count) break;
        if (j >= count) continue;
        const R first = ranks[i], second = ranks[j];
        if (first < second) {
          ranks[i] = second;
          ranks[j] = first;
        }
      }
      __syncthreads();
    }
  }
}

// Hands a block the ranks of a row from the best on, a chunk at a time, in shared memory.
template <int kThreads, class R>
struct Leaders {
  static constexpr int kChunk = 2 * kThreads;
  struct Memory {
    R ranks[2 * kChunk];
  };

  R* ranks;
  selection::Between<R> range;  // Of those that are still to come.

  // Finds up to `wanted`, which is at most a chunk, and returns how many. Whenever the memory is
  // full it keeps only that many, and from then on takes only what beats the worst of them.
  template <class RankAt>
  DEVICE int Next(u32 length, int wanted, const RankAt& rank_at) {
    const auto load = [&](u32 i) { return i < length ? rank_at(i) : R{}; };
    selection::Between<R> open = range;
    int held = 0;
    R ahead = load(threadIdx.x);
#pragma unroll 1
    for (u32 first = 0; first < length; first += kThreads) {
      const R rank = ahead;
      ahead = load(first + kThreads + threadIdx.x);
      const bool takes = open.Holds(rank);
      const Census census = CountYes<kThreads>(takes);
      if (takes) ranks[held + census.before] = rank;
      held += census.total;
      if (held + kThreads <= 2 * kChunk && first + kThreads < length) continue;
      __syncthreads();
      SortRanks<kThreads>(ranks, held);
      held = min(held, wanted);
      if (held == wanted) open.floor = ranks[held - 1];
    }
    if (held > 0) range.ceiling = ranks[held - 1];
    return held;
  }
};

template <class P>
struct RowAt {
  const typename P::T* x;
  i64* out;

  DEVICE RowAt(const RowArguments& a, u64 row)
      : x(Global<typename P::T>(a.x.address)), out(Global<i64>(a.out.address)) {
#pragma unroll
    for (int axis = 1; axis < P::kRank; ++axis) {
      const i64 coordinate = axis + 1 < P::kRank ? Take(row, a.extent[axis]) : row;
      x += coordinate * a.x.stride[axis];
      out += coordinate * a.out.stride[axis];
    }
  }
};

// A block takes a row.
template <class P>
DEVICE void TopK(const RowArguments& a) {
  const RowAt<P> row(a, blockIdx.x);
  using Key = decltype(KeyAt(row.x));
  using Best = Leaders<P::kThreads, decltype(selection::RankOf(Key{}, 0))>;
  __shared__ typename Best::Memory memory;
  Best best{memory.ranks, selection::AllRanks<Key>()};
  const Key flip = a.largest ? 0 : ~Key{};
#pragma unroll 1
  for (i64 done = 0; done < a.count; done += Best::kChunk) {
    const int found = best.Next(a.extent[0], min(a.count - done, i64{Best::kChunk}), [&](u32 i) {
      return selection::RankOf(KeyAt(row.x + i * a.x.stride[0]) ^ flip, i);
    });
#pragma unroll 1
    for (int i = threadIdx.x; i < found; i += P::kThreads)
      row.out[(done + i) * a.out.stride[0]] = selection::PositionOf(best.ranks[i]);
  }
}

template <class P>
DEVICE void ArgMax(const RowArguments& a) {
  constexpr int kRows = P::kThreads / P::kTeam, kStep = P::kRowsFastest ? kRows : 1;
  const int member = P::kRowsFastest ? threadIdx.x / kRows : threadIdx.x % P::kTeam;
  const i64 index = static_cast<i64>(blockIdx.x) * kRows +
                    (P::kRowsFastest ? threadIdx.x % kRows : threadIdx.x / P::kTeam);
  const RowAt<P> row(a, index);
  using Key = decltype(KeyAt(row.x));
  using R = decltype(selection::RankOf(Key{}, 0));
  const u32 length = index < a.rows ? a.extent[0] : 0;
  const Key flip = a.largest ? 0 : ~Key{};
  const auto mirrored = [&](int position) -> int {
    return a.last ? length - 1 - position : position;
  };
  R best{};
#pragma unroll 4
  for (u32 i = member; i < length; i += P::kTeam) {
    Key key = KeyAt(row.x + i * a.x.stride[0]);
    if (kSame<decltype(Widen(*row.x)), f32> && key == ~Key{}) {
      if (a.skips_nan && i > 0) continue;
    } else {
      key ^= flip;
    }
    const R rank = selection::RankOf(key, mirrored(i));
    if (best < rank) best = rank;
  }
  if constexpr (P::kTeam > 1) {
    __shared__ R bests[P::kThreads];
#pragma unroll 1
    for (int half = P::kTeam / 2; half > 0; half /= 2) {
      if (member >= half && member < 2 * half) bests[threadIdx.x] = best;
      __syncthreads();
      if (member < half && best < bests[threadIdx.x + half * kStep])
        best = bests[threadIdx.x + half * kStep];
    }
  }
  if (index < a.rows && member == 0)
    *row.out = length == 0 ? 0 : mirrored(selection::PositionOf(best));
}
