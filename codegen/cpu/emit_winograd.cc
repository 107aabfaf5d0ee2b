// Winograd conv in one kernel. A thread transforms a block of tiles into its own cache. For one
// panel of filters after another it then multiplies at each point, a slice of the channels at a
// time, transforms back and runs the epilogue. A large filter's slices are transformed as they are
// needed. A tile that fails the `TileCheck` is copied as it is, and multiplied directly.
#include <numeric>
#include <ranges>

#include "codegen/cpu/emit.h"
#include "codegen/cpu/product.h"
#include "codegen/cpu/results.h"
#include "codegen/cpu/taps.h"
#include "codegen/cpu/tile_check.h"
#include "codegen/cpu/winograd_filter.h"

namespace detfuse::cpu {
namespace {

class WinogradConv {
 public:
  explicit WinogradConv(Code& code) : code_(code) {
    constexpr int64_t kSumsInFlight = 8, kMostDepth = 128;
    // Panels of two vectors make more work items. Where those abound, wider ones load less.
    const int64_t vectors = CountTiles(filters_, code.lanes);
    const bool pairs = vectors % 2 == 0 && !(vectors % 4 == 0 && HasManyTiles(conv_, tile_));
    tiling_ = ChooseTiling(code.cpu, tiles_, pairs ? 2 * code.lanes : filters_, 1);
    tiling_.panels = CountTiles(filters_, tiling_.width);
    few_rows_ = tiles_.constant()
                    ? tiling_.rows
                    : std::min<int>(tiling_.rows, CountTiles(kSumsInFlight, tiling_.vectors));
    ChooseBlocks();
    const int64_t phases =
        std::min(tile_[0].stride, tile_[0].taps) * std::min(tile_[1].stride, tile_[1].taps);
    slice_ = EvenTile(channels_, kMostDepth / phases, code.lanes);
    slices_ = CountTiles(channels_, slice_);
    depth_ = slice_ * phases;
    factor_plane_ = Pitch(code.cpu, tiling_.block * depth_);
    product_plane_ = Pitch(code.cpu, tiling_.block * tiling_.width);
  }

  void Emit() {
    const WinogradFilter packed{filter_, tile_, tiling_.width, slice_, stored_};
    const Dim constants = code_.allocator.constants(
        conv_, "winograd", packed.size(), std::bind_front(&WinogradFilter::Write, packed));
    plain_ = code_.Pointer(code_.Size(constants), "float");
    zeros_ = code_.Pointer(code_.Size(constants + packed.zeros() * 4), map_.base.element);
    panel_ = code_.TakeComponent(tiling_.panels);
    const Value block = code_.TakeComponent(blocks_);
    const auto start = [&](const Value& index) {
      return index * code_.Size(CeilDiv(tiles_, tiling_.rows)) / code_.Size(blocks_) * tiling_.rows;
    };
    const Value first = start(block);
    count_ = Min(start(block + 1), code_.Size(tiles_)) - first;
    const auto for_each_segment = [&](const std::function<void(const Segment&)>& visit) {
      ForEachSegment(code_, first, count_, code_.Size(down_), code_.Size(across_), visit);
    };
    factors_ = code_.Scratch(slices_ * points_ * factor_plane_);
    products_ = code_.Scratch(points_ * product_plane_);
    const Results results(code_, tiling_.block * tile_[0].outputs * tile_[1].outputs,
                          tiling_.width);
    corners_ = code_.Scratch(3 * tiling_.block, "i64");
    direct_ = code_.Scratch(tiling_.block, "i64");
    const TileCheck check{code_, tile_, channels_, plain_ + packed.scales(), tiling_.block};
    code_.Once(block, [&] {
      for_each_segment([&](const Segment& segment) { TransformMap(segment, check); });
    });
    code_.For(slices_, [&](const Value& index) {
      const Chunk slice = Slice(index);
      const Value before = (panel_ * channels_ + slice.start) * (pixels_ * tiling_.width);
      MultiplyPoints(slice,
                     stored_ ? plain_ + (packed.transformed() + before) : TransformWeights(slice));
    });
    code_.For(count_, [&](const Value& slot) {
      code_.If(Load(direct_ + slot) != 0, [&] { MultiplyDirectly(slot); });
    });
    for_each_segment([&](const Segment& segment) { Finish(results, segment); });
  }

 private:
  // Each block must repay its weights, which it transforms, or reads from near or far. It may be
  // half as large where that makes enough work items for many threads.
  void ChooseBlocks() {
    constexpr int64_t kManyItems = 32, kNearFloats = 100 << 10, kNearTiles = 24, kFarTiles = 48;
    const int64_t rows = tiling_.rows, most = !stored_ ? kTilesPerTransform
                                              : pixels_ * channels_ * filters_ > kNearFloats
                                                  ? kFarTiles
                                                  : kNearTiles;
    const Dim passes = CeilDiv(tiles_, rows);
    blocks_ = Max(CeilDiv(passes, CountTiles(most, rows)),
                  Min(CountTiles(kManyItems, tiling_.panels), tiles_ / (most / 2)));
    tiling_.block =
        rows * (passes.constant() > 0 ? CountTiles(*passes.constant(), *blocks_.constant())
                                      : CountTiles(most, rows));
  }

  using Transform = Values (*)(const WinogradAxis&, const Values&);
  using Read = std::function<Value(int, int)>;

  // Along both axes of a grid that `read(row, column)` gives. `write` gets each finished row.
  void TransformGrid(Transform transform, int height, int width, const Read& read,
                     const std::function<void(int, const Values&)>& write) {
    std::vector<Values> columns;
    for (int j = 0; j < width; ++j) {
      Values column;
      for (int i = 0; i < height; ++i) column.push_back(read(i, j));
      columns.push_back(transform(tile_[0], column));
    }
    for (size_t i = 0; i < columns[0].size(); ++i)
      write(i, transform(tile_[1], ListOf(columns, [&](const Values& at) { return at[i]; })));
  }

  // Transforms each phase of a grid of pixels or of taps. `write` gets a value for each pixel.
  void TransformPhases(Transform transform, int height, int width, const Read& read,
                       const std::function<void(int, int, const Value&)>& write) {
    const int down = tile_[0].stride, across = tile_[1].stride;
    for (int top = 0; top < std::min(down, height); ++top) {
      for (int left = 0; left < std::min(across, width); ++left) {
        TransformGrid(
            transform, CountTiles(height - top, down), CountTiles(width - left, across),
            [&](int i, int j) { return read(top + i * down, left + j * across); },
            [&](int i, const Values& row) {
              for (int j = 0; j < std::ssize(row); ++j)
                write(top + i * down, left + j * across, row[j]);
            });
      }
    }
  }

  // How many are summed at a point of one axis.
  Value Phases(int axis, const Value& point) const {
    const WinogradAxis& along = tile_[axis];
    return along.stride == 1 ? 1 : Min(along.pixels() - point * along.stride, along.stride);
  }

  // Pixel (i, j) of a tile stands for a point, and for one of the phases that are summed there.
  Value PointOf(const Value& i, const Value& j) const {
    return i / tile_[0].stride * tile_[1].points() + j / tile_[1].stride;
  }
  Value PhaseOf(const Value& i, const Value& j) const {
    return j % tile_[1].stride * Phases(0, i / tile_[0].stride) + i % tile_[0].stride;
  }

  Chunk Slice(const Value& index) const { return code_.ChunkAt(1, channels_, slice_, index); }

  Value Factors(const Chunk& slice, const Value& slot, const Value& point,
                const Value& phase) const {
    return factors_ + (slice.start / slice_ * (points_ * factor_plane_) + slot * depth_) +
           (point * factor_plane_ + phase * slice.count);
  }
  Value Products(const Value& slot, const Value& point) const {
    return products_ + slot * tiling_.width + point * product_plane_;
  }
  // Where a point's weights start among a slice's. A thread's own copy has gaps between them, which
  // spread its stores over the sets of the cache.
  Value WeightsOffset(const Chunk& slice, const Value& point) const {
    const Value i = point / tile_[1].points(), j = point % tile_[1].points();
    const Value phases =
        i * (tile_[0].stride * tile_[1].pixels()) + Phases(0, i) * j * tile_[1].stride;
    return phases * tiling_.width * slice.count + point * (stored_ ? 0 : kLineFloats);
  }
  Value Plain(const Value& channel) const {
    return plain_ + (panel_ * channels_ + channel) * (taps_ * tiling_.width);
  }

  // `visit(c, mask, put)` for each vector of channels, where `put(i, j, factor)` stores a pixel's.
  using Put = std::function<void(const Value&, const Value&, const Value&)>;
  void FillFactors(const Value& slot,
                   const std::function<void(const Value&, const Value&, const Put&)>& visit) {
    code_.ForEachRun({1, channels_}, [&](const Value& c, const Value& mask) {
      const Chunk slice = Slice(slices_ > 1 ? c / slice_ : 0);
      const Value to = Factors(slice, slot, 0, 0) + (c - slice.start);
      visit(c, mask, [&](const Value& i, const Value& j, const Value& factor) {
        Store(to + (PointOf(i, j) * factor_plane_ + PhaseOf(i, j) * slice.count), factor,
              depth_ > slice_ ? mask : true);
      });
    });
  }

  // A row or a column of the map.
  struct Line {
    Value offset, inside;
  };
  Line LineAt(int axis, const Value& at) const {
    return {at * map_.strides[2 + axis], (at >= 0) & (at < (axis == 0 ? y_ : x_).in)};
  }

  Value ReadPixel(const Value& image, const Line& row, const Line& column, const Value& c,
                  const Value& mask) const {
    const Value pixel = image + row.offset + column.offset, inside = row.inside & column.inside;
    const Value stride = map_.strides[1];
    if (!stride.is(1))
      return code_.Typed(code_.Read({pixel, map_.dtype, {stride}}, {{c}, 0, mask}, inside), "float",
                         code_.lanes);
    // Padding is a pixel of zeros, so that the loops over the channels need not ask.
    return code_.Read({Select(inside, pixel, zeros_), map_.dtype, {stride}}, {{c}, 0, mask});
  }

  void TransformMap(const Segment& segment, const TileCheck& check) {
    const int height = tile_[0].pixels(), width = tile_[1].pixels(),
              step = tile_[1].outputs * tile_[1].stride;
    const Value y = segment.y * tile_[0].outputs, top = y_.At(y, 0),
                image = map_.base + segment.n * map_.strides[0];
    const auto rows =
        ListOf(std::views::iota(0, height), [&](int i) { return LineAt(0, top + i); });
    code_.For(segment.count, [&](const Value& t) {
      const Value x = (segment.x + t) * tile_[1].outputs, left = x_.At(x, 0),
                  slot = segment.slot + t;
      const auto read = [&](const Value& i, const Value& j, const Value& c, const Value& mask) {
        return ReadPixel(image, i.known ? rows[*i.known] : LineAt(0, top + i), LineAt(1, left + j),
                         c, mask);
      };
      const auto transform = [&](const Value& c, const Value& mask, const Put& put) {
        const auto columns =
            ListOf(std::views::iota(0, width), [&](int j) { return LineAt(1, left + j); });
        const Value next = image + (c * map_.strides[1] + columns[0].offset);
        const Values starts = ListOf(rows, [&](const Line& row) { return next + row.offset; });
        const auto fetch = [&](int i, int j) {
          if (j + step >= width) Prefetch(starts[i] + (j + step) * map_.strides[3]);
          return ReadPixel(image, rows[i], columns[j], c, mask);
        };
        TransformPhases(TransformInput, height, width, fetch, put);
      };
      const Values corner = {segment.n, y, x};
      for (int i = 0; i < 3; ++i) Store(corners_ + (slot * 3 + i), corner[i]);
      Store(direct_ + slot, 0);
      code_.If(
          check.Passes(t, read, y_.out - y, x_.out - x), [&] { FillFactors(slot, transform); },
          [&] { CopyTile(slot, read); });
    });
  }

  // Each pixel takes the place of a factor. Zeros are their own transform, so a tile of nothing
  // else needs no direct product.
  void CopyTile(const Value& slot, const TileCheck::Reader& read) {
    const Variable bits(code_.Typed(0, "i32", code_.lanes));
    code_.For(tile_[0].pixels() * tile_[1].pixels(), [&](const Value& index) {
      const Value i = index / tile_[1].pixels(), j = index % tile_[1].pixels();
      FillFactors(slot, [&](const Value& c, const Value& mask, const Put& put) {
        const Value pixel = read(i, j, c, mask);
        put(i, j, pixel);
        bits.Set(*bits | Cast("bitcast", pixel, "i32") << 1);
      });
    });
    Store(direct_ + slot, Cast("zext", Reduce("or", *bits), "i64"));
  }

  // Result (i, j) takes the place of the product at point (i, j). A pass has a line of the tile.
  void MultiplyDirectly(const Value& slot) {
    const int64_t columns = tile_[1].points();
    Tiling line = tiling_;
    line.rows = tile_[columns > 1 ? 1 : 0].outputs;
    line.width = taps_ * tiling_.width;
    code_.For(tile_[0].outputs * tile_[1].outputs / line.rows, [&](const Value& i) {
      const Value to = Products(slot, i * columns);
      code_.For(slices_ * taps_, [&](const Value& step) {
        const Chunk slice = Slice(step / taps_);
        const Value tap = step % taps_, row = i * tile_[0].stride + tap / tile_[1].taps,
                    column = tap % tile_[1].taps;
        const Values sums = Multiply(
            code_, line,
            {Factors(slice, slot, PointOf(row, column), PhaseOf(row, column)), factor_plane_, 1,
             Plain(slice.start) + tap * tiling_.width, slice.count, slice_, 1});
        for (size_t k = 0; k < sums.size(); ++k) {
          const Value at =
              to + (k / line.vectors * product_plane_ + k % line.vectors * code_.lanes);
          Store(at, sums[k] + Load(Select(step > 0, at, code_.Zeros("float")), code_.lanes));
        }
      });
    });
  }

  Value TransformWeights(const Chunk& slice) {
    const int64_t width = tiling_.width;
    Value weights = code_.Scratch(pixels_ * slice_ * width + points_ * kLineFloats);
    code_.For(slice.count, [&](const Value& c) {
      code_.For(0, width, code_.lanes, [&](const Value& k) {
        const Value from = Plain(slice.start + c) + k, to = weights + (c * width + k);
        TransformPhases(
            TransformFilter, tile_[0].taps, tile_[1].taps,
            [&](int r, int s) { return Load(from + (r * tile_[1].taps + s) * width, code_.lanes); },
            [&](int i, int j, const Value& weight) {
              Store(
                  to + (WeightsOffset(slice, PointOf(i, j)) + PhaseOf(i, j) * width * slice.count),
                  weight);
            });
      });
    });
    return weights;
  }

  // Fetches the epilogue's memory for one row of a tile. The rows are numbered through the block.
  void FetchRow(const Value& index) {
    const Value corner = corners_ + index / tile_[0].outputs * 3;
    const Values at = {Load(corner), panel_ * tiling_.width,
                       Load(corner + 1) + index % tile_[0].outputs, Load(corner + 2)};
    const Section& body = code_.schedule.body;
    for (const auto* accesses : {&body.stores, &body.loads}) {
      for (const Access& access : *accesses) {
        if (access.sampler || access.view.defaults.strides[3] == 0 || access.lanes == 1) continue;
        const Memory memory = code_.MemoryOf(access, 1);
        for (int j = 0; j < tile_[1].outputs; ++j) {
          for (int64_t k = 0; k < tiling_.width; k += kLineFloats)
            Prefetch(AddressOf(memory, Moved(at, 3, j)) + k);
        }
      }
    }
  }

  // The weights that a pass fetches: its share of the next point's, or of the next slice's.
  Stream NextWeights(const Chunk& slice, const Value& end, const Value& point,
                     const Value& pass) const {
    if (stored_) return ShareOfPanel(tiling_, end, depth_, pass);
    const int64_t passes = tiling_.block > tiling_.rows ? 2 : 1;
    const int64_t lines =
        CountTiles(slice_ * taps_ * tiling_.width, passes * points_ * kLineFloats);
    const Value share = point * passes + Min(pass, passes - 1);
    return {Plain(slice.start + slice.count) + share * (lines * kLineFloats), kLineFloats, lines};
  }

  void MultiplyPoints(const Chunk& slice, const Value& weights) {
    // The last slice's passes fetch what the epilogue will need.
    const Value lines = count_ * tile_[0].outputs;
    const Variable fetched(Select(slice.start + slice.count == channels_, 0, lines));
    code_.For(points_, [&](const Value& point) {
      const Value depth =
          slice.count * Phases(0, point / tile_[1].points()) * Phases(1, point % tile_[1].points());
      const Value right = weights + WeightsOffset(slice, point);
      const auto pass = [&](int rows, const Value& slot) {
        const Value end = Min(*fetched + CountTiles(rows * tile_[0].outputs, points_), lines);
        code_.For(*fetched, end, 1, [&](const Value& index) { FetchRow(index); });
        fetched.Set(end);
        Tiling shape = tiling_;
        shape.rows = rows;
        const Value next = Select(slot + rows < count_, Factors(slice, slot + rows, point, 0),
                                  Factors(slice, 0, point + 1, 0));
        const std::vector<Stream> streams = {
            NextWeights(slice, right + depth * tiling_.width, point, slot / tiling_.rows),
            {next, kLineFloats, CountTiles(rows * depth_, kLineFloats)}};
        const Values sums = Multiply(code_, shape,
                                     {Factors(slice, slot, point, 0), depth_, 1, right, depth,
                                      depth_, std::gcd<int, int>(channels_, 4), streams});
        const auto store = [&](bool adds) {
          for (size_t i = 0; i < sums.size(); ++i) {
            const Value to = Products(slot, point) + i * code_.lanes;
            Store(to, adds ? sums[i] + Load(to, code_.lanes) : sums[i]);
          }
        };
        code_.If(slice.start > 0, [&] { store(true); }, [&] { store(false); });
      };
      // What is left after the whole passes goes in short ones.
      const Value whole = (count_ + few_rows_ - 1) / tiling_.rows * tiling_.rows;
      code_.For(0, whole, tiling_.rows, [&](const Value& slot) { pass(tiling_.rows, slot); });
      if (few_rows_ < tiling_.rows)
        code_.For(whole, count_, few_rows_, [&](const Value& slot) { pass(few_rows_, slot); });
    });
  }

  void Finish(const Results& results, const Segment& segment) {
    const int height = tile_[0].outputs, width = tile_[1].outputs, columns = tile_[1].points();
    const Chunk filters = code_.ChunkAt(1, filters_, tiling_.width, panel_);
    const Values corner = {segment.n, filters.start, segment.y * height, segment.x * width};
    const Value rows = Min(y_.out - corner[2], height);
    const bool ragged = results.direct() && !conv_.type.shape[3].IsKnownMultipleOf(width);
    code_.For(segment.count, [&](const Value& t) {
      const Value slot = segment.slot + t;
      const auto at = [&](const Value& i, int j, const Value& k) {
        return Products(slot, i * columns) + k + j * product_plane_;
      };
      const auto transform = [&](const Value& k, const Value&) {
        TransformGrid(
            TransformOutput, tile_[0].points(), columns,
            [&](int i, int j) { return Load(at(i, j, k), code_.lanes); },
            [&](int i, const Values& row) {
              for (int j = 0; j < width; ++j) Store(at(i, j, k), row[j]);
            });
      };
      code_.If(Load(direct_ + slot) == 0, [&] { code_.ForEachRun(filters, transform); });
      code_.For(rows, [&](const Value& i) {
        code_.ForEachRun(filters, [&](const Value& k, const Value& mask) {
          for (int j = 0; j < width; ++j) {
            const Value x = t * width + j;
            const Run run{{corner[0], corner[1] + k, corner[2] + i, corner[3] + x}, 1, mask};
            code_.If(ragged && j > 0 ? run.at[3] < x_.out : true, [&] {
              results.Put(run, i * tiling_.block * width + x, k, Load(at(i, j, k), code_.lanes));
            });
          }
        });
      });
    });
    if (results.direct()) return;
    code_.For(rows, [&](const Value& i) {
      results.Flush(
          {Moved(corner, 2, i), filters, {3, Min(x_.out - corner[3], segment.count * width)}},
          i * (tiling_.block * width));
    });
  }

  Code& code_;
  const Node& conv_ = *code_.schedule.anchor;
  const WinogradTile tile_ = *ChooseWinograd(conv_, code_.cpu);
  const bool stored_ = StoresTransformed(conv_, tile_);
  const Slide y_{code_, WindowOf(conv_)[0]}, x_{code_, WindowOf(conv_)[1]};
  const Memory map_ = code_.MemoryOf(code_.schedule.map(), 1);
  const Tensor& filter_ = conv_.operands[1]->value;
  const int64_t filters_ = filter_.shape[0], channels_ = filter_.shape[1];
  const int64_t points_ = tile_[0].points() * tile_[1].points();
  const int64_t pixels_ = tile_[0].pixels() * tile_[1].pixels();
  const int64_t taps_ = tile_[0].taps * tile_[1].taps;
  // The tiles of an image, and of all.
  const Dim down_ = CeilDiv(conv_.type.shape[2], tile_[0].outputs);
  const Dim across_ = CeilDiv(conv_.type.shape[3], tile_[1].outputs);
  const Dim tiles_ = conv_.type.shape[0] * down_ * across_;
  Tiling tiling_;
  int few_rows_;  // Of a short pass.
  Dim blocks_;
  int64_t slice_, slices_;  // The channels in one, and how many there are.
  int64_t depth_;           // Room for a slice's channels in each phase.
  int64_t factor_plane_, product_plane_;

  Value panel_, count_;  // The work item's, and how many tiles it has.
  Value plain_, zeros_;
  // For each point, a plane with a row for each tile of the block. Each slice has its own factors.
  Value factors_, products_;
  Value corners_;  // For each tile, the image, row and column of its first result.
  Value direct_;   // For each tile, nonzero if it is multiplied directly.
};

}  // namespace

void EmitWinograd(Code& code) { WinogradConv(code).Emit(); }

}  // namespace detfuse::cpu
