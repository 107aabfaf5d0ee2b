// Conv as a matrix product whose left operand is never built. Its rows are the result's pixels,
// its columns are filters, and its depth runs over filter taps and, within each, channels.
//
// A block of four warps computes one tile. A ring of slots in shared memory is filled ahead of
// the arithmetic, and the epilogue runs on the sums while they are still in registers.
//
// `P` holds the constants:
//   kTensorCores, kRingSize
//   kTileM, kTileN, kWarpM, kWarpN   the block's and a warp's pixels and filters
//   kLanes                           channels in one copy; a tap's channels are padded to this
//   kRun                             neighbouring filters that the epilogue gets at once
//   kGroups, kDepth, kFilters        with the channels and filters of one group, or -1 if only
//                                    `Sizes` has them
//   kTapsY, kTapsX                   the most that any block has
//   kTransposed                      a block then takes the pixels of one phase
//   kBatched                         a block then takes the pixels of one row, and its filters
//   kSplits                          of the depth, as in splits.cuh
#pragma once

#include "codegen/cuda/device/splits.cuh"
#include "codegen/cuda/device/warp_product.cuh"
#include "codegen/cuda/device/window.cuh"

constexpr int kGemmThreads = 128;

// The channels and filters of one group.
template <class P>
struct Sizes {
  int given_depth, given_filters;

  DEVICE int depth() const { return P::kDepth < 0 ? given_depth : P::kDepth; }
  DEVICE int filters() const { return P::kFilters < 0 ? given_filters : P::kFilters; }
  DEVICE u32 copies_in_tap() const { return (depth() + (P::kLanes - 1u)) / P::kLanes; }
  DEVICE u32 copies() const { return P::kTapsY * P::kTapsX * copies_in_tap(); }
};

// A pixel of the result.
struct Pixel {
  u32 n, y, x;

  // Counts in 32 bits, so that only the tile's first pixel needs a 64-bit division. Past the row
  // of a batched conv, the pixel is in no image.
  template <class P>
  DEVICE Pixel Plus(int count, const Window& window, u32 images) const {
    const u32 column = x + count;
    if constexpr (P::kBatched) return {column < window.x.out ? n : images, y, column};
    const u32 row = y + column / window.x.out;
    return {n + row / window.y.out, row % window.y.out, column % window.x.out};
  }
};

// A thread fills the same few bytes of depth in several rows of each tile.
template <class P, class T>
struct Rows {
  static constexpr int kCopiesInRow = kRowBytes / sizeof(T) / P::kLanes;
  static constexpr int kStep = kGemmThreads / kCopiesInRow;
  static constexpr int kPixels = P::kTileM / kStep;
};

// Computes the pixels' rows in registers, from a source as in window.cuh.
template <class P, class T, class Source>
struct PixelLoader {
  static constexpr bool kAsync = false;
  using R = Rows<P, T>;
  const Source& source;
  const Window& window;
  const u32 images;
  const int first_channel;
  Pixel pixels[R::kPixels];

  DEVICE void Aim(int i, Pixel pixel) { pixels[i] = pixel; }

  DEVICE void Fill(char* to, int c, int r, int s, int count) const {
#pragma unroll
    for (int i = 0; i < R::kPixels; ++i) {
      const int at[4] = {static_cast<int>(pixels[i].n), first_channel + c,
                         static_cast<int>(pixels[i].y), static_cast<int>(pixels[i].x)};
      f32 run[P::kLanes] = {};
      if (count > 0 && pixels[i].n < images)
        source(window, at, r, s, P::kDepth % P::kLanes == 0 ? P::kLanes : count, run);
      Vector<T, P::kLanes> vector;
#pragma unroll
      for (int l = 0; l < P::kLanes; ++l)
        vector.lane[l] = Narrow<T>(P::kDepth % P::kLanes == 0 || l < count ? run[l] : 0);
      *reinterpret_cast<decltype(vector.bits)*>(to + i * R::kStep * kRowBytes) = vector.bits;
    }
  }
};

// Copies them straight from a map.
template <class P, class T>
struct PixelLoader<P, T, Map<T>> {
  static constexpr bool kAsync = true;
  using R = Rows<P, T>;
  const Map<T>& map;
  const Window& window;
  const u32 images;
  const int first_channel;
  const T* corner[R::kPixels];  // Of each pixel's window. It may lie in the padding.
  int top[R::kPixels], left[R::kPixels];

  DEVICE void Aim(int i, Pixel pixel) {
    top[i] = window.y.At(pixel.y, 0);
    left[i] = window.x.At(pixel.x, 0);
    corner[i] = map.At(pixel.n, first_channel, top[i], left[i]);
    if (pixel.n >= images) top[i] = 1 << 31;  // No tap reaches the map from here.
  }

  DEVICE void Fill(char* to, int c, int r, int s, int count) const {
    const u32 dy = static_cast<u32>(r) * window.y.dilation,
              dx = static_cast<u32>(s) * window.x.dilation;
    const i64 offset = map.At(0, c, dy, dx) - map.data;
#pragma unroll
    for (int i = 0; i < R::kPixels; ++i) {
      const bool inside = window.y.Inside(top[i] + dy) && window.x.Inside(left[i] + dx);
      CopyAsync<P::kLanes>(to + i * R::kStep * kRowBytes, corner[i] + offset, inside ? count : 0);
    }
  }
};

template <class P, class T, class Source>
struct SlotLoader {
  static constexpr int kCopiesInRow = Rows<P, T>::kCopiesInRow, kRowStep = Rows<P, T>::kStep;
  static constexpr int kFilterRows = (P::kTileN + kRowStep - 1) / kRowStep;
  static constexpr int kSlotBytes = (P::kTileM + P::kTileN) * kRowBytes;

  PixelLoader<P, T, Source> pixels;
  const Map<T>& filter;
  const int row = threadIdx.x / kCopiesInRow, column = threadIdx.x % kCopiesInRow;
  const Sizes<P> sizes;
  const T* filters;
  int filters_left, first_step;

  DEVICE SlotLoader(const Source& source, const Map<T>& filter, const Window& window, u32 images,
                    Sizes<P> sizes, Pixel first_pixel, int group, int first_filter, int split)
      : pixels{source, window, images, group * sizes.depth()},
        filter(filter),
        sizes(sizes),
        filters(filter.At(group * sizes.filters() + first_filter, 0, 0, 0)),
        filters_left(sizes.filters() - first_filter),
        first_step(split * steps()) {
#pragma unroll
    for (int i = 0; i < Rows<P, T>::kPixels; ++i)
      pixels.Aim(i, first_pixel.Plus<P>(row + i * kRowStep, window, images));
  }

  // Of each split.
  DEVICE int steps() const {
    constexpr u32 kCopiesInStep = kCopiesInRow * P::kSplits;
    return (sizes.copies() + kCopiesInStep - 1) / kCopiesInStep;
  }

  // `mma.sync` gives a thread two columns of every eight. Filters are stored in the order that
  // makes those columns `kRun` neighbouring filters, which is what allows 16-byte stores.
  static DEVICE int FilterInRow(int row) {
    constexpr int kSpan = 4 * P::kRun;
    return row / kSpan * kSpan + row % 8 / 2 * P::kRun + row % kSpan / 8 * 2 + row % 2;
  }

  // Whatever lies past the map, the filters or the last step is filled with zeros.
  DEVICE void Start(int step, char* slot) const {
    const u32 copy = (first_step + step) * kCopiesInRow + column;
    // A depth that is not a constant has one tap, and needs no division.
    const u32 tap = P::kDepth < 0 ? 0 : copy / sizes.copies_in_tap();
    const int c = (P::kDepth < 0 ? copy : copy % sizes.copies_in_tap()) * P::kLanes;
    const int r = tap / P::kTapsX, s = tap % P::kTapsX;
    const int whole = P::kDepth % P::kLanes == 0 ? P::kLanes : min(P::kLanes, sizes.depth() - c);
    const bool in_phase = !P::kTransposed || (r < pixels.window.y.taps && s < pixels.window.x.taps);
    const int count =
        copy < sizes.copies() && (P::kSplits == 1 || step < steps()) && in_phase ? whole : 0;
    char* to = slot + TileOffset(row, column * P::kLanes * sizeof(T));
    pixels.Fill(to, c, r, s, count);
    const T* taps = filters + (filter.At(0, c, r, s) - filter.data);
#pragma unroll
    for (int i = 0; i < kFilterRows; ++i) {
      if (P::kTileN % kRowStep != 0 && row >= P::kTileN) break;
      const int k = FilterInRow(row + i * kRowStep);
      const bool exists = P::kFilters % P::kTileN == 0 || k < filters_left;
      CopyAsync<P::kLanes>(to + (P::kTileM + i * kRowStep) * kRowBytes, taps + k * filter.stride[0],
                           exists ? count : 0);
    }
    CommitCopies();
  }
};

// `epilogue(i, count, run)` gets `count` sums of neighbouring filters, from coordinate `i` on.
template <class P, class Source, class T, class Epilogue>
DEVICE void ImplicitGemm(const Source& source, Map<T> filter, const Window& whole, u32 images,
                         Sizes<P> sizes, const Epilogue& epilogue) {
  using Loader = SlotLoader<P, T, Source>;
  extern __shared__ __align__(128) char ring[];
  const auto slot = [&](u32 step) { return ring + step % P::kRingSize * Loader::kSlotBytes; };

  // Blocks that share pixels are neighbours, so that they find them in L2.
  u64 index = blockIdx.x;
  const int first_filter =
      Take(index, (sizes.filters() + (P::kTileN - 1u)) / P::kTileN) * P::kTileN;
  const int group = Take(index, P::kGroups);
  const int split = Take(index, P::kSplits);
  Window window = whole;
  const int step_y = P::kTransposed ? whole.y.stride : 1, phase_y = Take(index, step_y);
  const int step_x = P::kTransposed ? whole.x.stride : 1, phase_x = Take(index, step_x);
  if constexpr (P::kTransposed) {
    EnterPhase(phase_y, window.y, filter, 2);
    EnterPhase(phase_x, window.x, filter, 3);
  }
  Pixel first_pixel;
  if constexpr (P::kBatched) {
    first_pixel.x = Take(index, (window.x.out + (P::kTileM - 1u)) / P::kTileM) * P::kTileM;
  } else {
    index *= P::kTileM;
    first_pixel.x = Take(index, window.x.out);
  }
  first_pixel.y = Take(index, window.y.out);
  first_pixel.n = index;
  if constexpr (P::kBatched) filter.data = filter.At(0, 0, first_pixel.n, first_pixel.y);

  const Loader loader(source, filter, window, images, sizes, first_pixel, group, first_filter,
                      split);
#pragma unroll(PixelLoader<P, T, Source>::kAsync ? P::kRingSize : 1)
  for (int step = 0; step < P::kRingSize - 1; ++step) loader.Start(step, slot(step));

  constexpr int kWarpsAcross = P::kTileN / P::kWarpN;
  const int warp_m = threadIdx.x / 32 / kWarpsAcross * P::kWarpM;
  const int warp_n = threadIdx.x / 32 % kWarpsAcross * P::kWarpN;
  const int rows = warp_m * kRowBytes, columns = (P::kTileM + warp_n) * kRowBytes;
  f32 sums[P::kWarpM / 16][P::kWarpN / 8][4] = {};

  // Given the count, NVRTC unrolls these loops whatever the pragma says.
  u32 steps = loader.steps();
  if (P::kDepth >= 0 && steps > 2) Pin(steps);

  // Each step refills the slot of the step before, which every warp has read by the last barrier.
  if constexpr (P::kTensorCores) {
    // One half's fragments load while the other half multiplies. The barrier starts the loop, since
    // ptxas would move products from behind it to before it. `second` starts as zeros.
    Fragments<T, P::kWarpM, P::kWarpN> first, second = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      AwaitCopies<P::kRingSize - 2>();
      first.Load(slot(step) + rows, slot(step) + columns, 0);
      second.MultiplyInto(sums);
      second.Load(slot(step) + rows, slot(step) + columns, 1);
      loader.Start(step + P::kRingSize - 1, slot(step + P::kRingSize - 1));
      first.MultiplyInto(sums);
    }
    second.MultiplyInto(sums);
  } else {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      AwaitCopies<P::kRingSize - 2>();
      loader.Start(step + P::kRingSize - 1, slot(step + P::kRingSize - 1));
      MultiplyWithFma<T, P::kWarpM, P::kWarpN>(slot(step) + rows, slot(step) + columns, sums);
    }
  }
  AwaitCopies<0>();  // No copy may outlive the block's shared memory.

#pragma unroll
  for (int i = 0; i < P::kWarpM / 8; ++i) {
    const Pixel pixel = first_pixel.Plus<P>(warp_m + 8 * i + threadIdx.x % 32 / 4, window, images);
    const int y = pixel.y * step_y + phase_y, x = pixel.x * step_x + phase_x;
    if (P::kTransposed && (y >= whole.y.out || x >= whole.x.out)) continue;
#pragma unroll
    for (int span = 0; span < P::kWarpN / (4 * P::kRun); ++span) {
      const int k = first_filter + warp_n + (4 * span + threadIdx.x % 4) * P::kRun;
      if (pixel.n >= images || (P::kFilters % P::kTileN != 0 && k >= sizes.filters())) continue;
      f32 run[P::kRun];
#pragma unroll
      for (int l = 0; l < P::kRun; ++l)
        run[l] = sums[i / 2][(span * P::kRun + l) / 2][i % 2 * 2 + l % 2];
      const int at[4] = {static_cast<int>(split * images + pixel.n), group * sizes.filters() + k, y,
                         x};
      epilogue(at, P::kFilters % P::kRun == 0 ? P::kRun : min(P::kRun, sizes.filters() - k), run);
    }
  }
}
