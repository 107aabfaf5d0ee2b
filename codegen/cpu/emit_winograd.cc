// Winograd conv in one kernel. A thread transforms a block of tiles into its own cache. For one
// panel of filters after another it then multiplies at each point, transforms back and runs the
// epilogue. A tile that fails the `TileCheck` is copied as it is, and multiplied directly.
#include <numeric>

#include "codegen/cpu/emit.h"
#include "codegen/cpu/product.h"
#include "codegen/cpu/results.h"
#include "codegen/cpu/taps.h"
#include "codegen/cpu/tile_check.h"

namespace detfuse::cpu {
namespace {

class WinogradConv {
 public:
  explicit WinogradConv(Code& code) : code_(code) {
    constexpr int64_t kBlockFloats = 1 << 16, kFewestTiles = 48, kMostTiles = 96;
    tiling_ = ChooseTiling(
        code.cpu, tiles_, filters_,
        std::clamp<int64_t>(kBlockFloats / (points_ * pitch_), kFewestTiles, kMostTiles));
    factor_plane_ = Pitch(code.cpu, tiling_.block * pitch_);
    product_plane_ = Pitch(code.cpu, tiling_.block * tiling_.width);
  }

  void Emit() {
    // The constants are the transformed filter, the plain one, and the channels' scales.
    const int64_t plane = channels_ * tiling_.width, plain = tiling_.panels * points_ * plane,
                  scales = plain + tiling_.panels * taps_ * plane;
    const Dim constants = code_.allocator.constants(
        conv_, "winograd", scales + channels_,
        [=, filter = filter_, tile = tile_, width = tiling_.width, planes = tiling_.panels * taps_](
            std::byte* bytes, int threads) {
          auto* to = reinterpret_cast<float*>(bytes);
          TransformFilter(filter, tile, width, to, to + plain, threads);
          ScaleChannels(to + plain, planes, filter.shape[1], width, to + scales);
        });
    const Value weights = code_.Pointer(code_.Size(constants), "float");
    const Value panel = code_.TakeComponent(tiling_.panels),
                block = code_.TakeComponent(CeilDiv(tiles_, tiling_.block));
    const Value first = block * tiling_.block,
                count = Min(code_.Size(tiles_) - first, tiling_.block);
    const auto for_each_segment = [&](const std::function<void(const Segment&)>& visit) {
      ForEachSegment(code_, first, count, code_.Size(down_), code_.Size(across_), visit);
    };
    factors_ = code_.Scratch(points_ * factor_plane_);
    products_ = code_.Scratch(points_ * product_plane_);
    const Results results(code_, tiling_.block * tile_[0].outputs * tile_[1].outputs,
                          tiling_.width);
    direct_ = code_.Scratch(tiling_.block, "i64");
    const TileCheck check{code_, tile_, channels_, weights + scales, tiling_.block};
    code_.Once(block, [&] {
      for_each_segment([&](const Segment& segment) { TransformMap(segment, check); });
    });
    MultiplyPoints(weights, panel, count);
    code_.For(count, [&](const Value& slot) {
      code_.If(IsDirect(slot),
               [&] { MultiplyDirectly(weights + (plain + panel * (taps_ * plane)), slot); });
    });
    for_each_segment([&](const Segment& segment) { Finish(results, panel, segment); });
  }

 private:
  using Transform = Values (*)(const WinogradAxis&, const Values&);

  // Along both axes of a grid that `read(row, column)` gives. `write` gets each finished row.
  void TransformGrid(Transform transform, const std::function<Value(int, int)>& read,
                     const std::function<void(int, const Values&)>& write) {
    std::vector<Values> columns;
    for (int j = 0; j < tile_[1].points(); ++j) {
      Values column;
      for (int i = 0; i < tile_[0].points(); ++i) column.push_back(read(i, j));
      columns.push_back(transform(tile_[0], column));
    }
    for (size_t i = 0; i < columns[0].size(); ++i)
      write(i, transform(tile_[1], ListOf(columns, [&](const Values& at) { return at[i]; })));
  }

  Value IsDirect(const Value& slot) { return Load(direct_ + slot) != 0; }

  void TransformMap(const Segment& segment, const TileCheck& check) {
    const Memory map = code_.MemoryOf(code_.schedule.map(), 1);
    const Value y = segment.y * tile_[0].outputs, top = y_.At(y, 0);
    code_.For(segment.count, [&](const Value& t) {
      const Value x = (segment.x + t) * tile_[1].outputs, left = x_.At(x, 0),
                  slot = segment.slot + t;
      const auto read = [&](const Value& i, const Value& j, const Value& c, const Value& mask) {
        const Value row = top + i, column = left + j;
        return ReadMap(code_, {{segment.n, c, row, column}, 1, mask},
                       ((row >= 0) & (row < y_.in)) & ((column >= 0) & (column < x_.in)));
      };
      const auto transform = [&](const Value& c, const Value& mask) {
        const Value to = factors_ + (slot * pitch_ + c);
        const auto fetch = [&](int i, int j) {
          if (j >= tile_[1].taps - 1)
            Prefetch(AddressOf(map, {segment.n, c, top + i, left + j + tile_[1].outputs}));
          return read(i, j, c, mask);
        };
        TransformGrid(TransformInput, fetch, [&](int i, const Values& row) {
          for (size_t j = 0; j < row.size(); ++j)
            Store(to + (i * row.size() + j) * factor_plane_, row[j]);
        });
      };
      Store(direct_ + slot, 0);
      code_.If(
          check.Passes(t, read, y_.out - y, x_.out - x),
          [&] { code_.ForEachRun({1, channels_}, transform); }, [&] { CopyTile(slot, read); });
    });
  }

  // Each pixel takes the place of a point's factors. Zeros are their own transform, so a tile of
  // nothing else needs no direct product.
  void CopyTile(const Value& slot, const TileCheck::Reader& read) {
    const Variable bits(code_.Typed(0, "i32", code_.lanes));
    code_.For(points_, [&](const Value& point) {
      code_.ForEachRun({1, channels_}, [&](const Value& c, const Value& mask) {
        const Value pixel = read(point / tile_[1].points(), point % tile_[1].points(), c, mask);
        Store(factors_ + (point * factor_plane_ + slot * pitch_ + c), pixel);
        bits.Set(*bits | Cast("bitcast", pixel, "i32") << 1);
      });
    });
    Store(direct_ + slot, Cast("zext", Reduce("or", *bits), "i64"));
  }

  // Result (i, j) takes the place of the product at point (i, j). A pass has a line of the tile.
  void MultiplyDirectly(const Value& weights, const Value& slot) {
    const int64_t columns = tile_[1].points(), size = channels_ * tiling_.width;
    Tiling line = tiling_;
    line.rows = tile_[columns > 1 ? 1 : 0].outputs;
    code_.For(tile_[0].outputs * tile_[1].outputs / line.rows, [&](const Value& i) {
      const Value to = products_ + (i * columns * product_plane_ + slot * tiling_.width);
      code_.For(taps_, [&](const Value& tap) {
        const Value point = (i + tap / tile_[1].taps) * columns + tap % tile_[1].taps;
        const Values sums =
            Multiply(code_, line,
                     {factors_ + (point * factor_plane_ + slot * pitch_), factor_plane_, 1,
                      weights + tap * size, channels_, channels_, 1});
        for (size_t k = 0; k < sums.size(); ++k) {
          const Value at =
              to + (k / line.vectors * product_plane_ + k % line.vectors * code_.lanes);
          Store(at, sums[k] + Load(Select(tap > 0, at, code_.Zeros("float")), code_.lanes));
        }
      });
    });
  }

  void MultiplyPoints(const Value& weights, const Value& panel, const Value& count) {
    const int64_t size = channels_ * tiling_.width, rows = tiling_.rows;
    code_.For(points_, [&](const Value& point) {
      const Value index = panel * points_ + point, next = (index + 1) % (tiling_.panels * points_);
      code_.For((count + rows - 1) / rows, [&](const Value& pass) {
        const Value left = factors_ + (point * factor_plane_ + pass * (rows * pitch_));
        const Stream next_rows{left + rows * pitch_, kLineFloats, rows * pitch_ / kLineFloats};
        const Values sums =
            Multiply(code_, tiling_,
                     {left,
                      pitch_,
                      1,
                      weights + index * size,
                      channels_,
                      channels_,
                      std::gcd<int, int>(channels_, 4),
                      {ShareOfPanel(tiling_, weights + next * size, channels_, pass), next_rows}});
        const Value to = products_ + (point * product_plane_ + pass * (rows * tiling_.width));
        for (size_t i = 0; i < sums.size(); ++i) Store(to + i * code_.lanes, sums[i]);
      });
    });
  }

  void Finish(const Results& results, const Value& panel, const Segment& segment) {
    const int height = tile_[0].outputs, width = tile_[1].outputs;
    const Chunk filters = code_.ChunkAt(1, filters_, tiling_.width, panel);
    const Values corner = {segment.n, filters.start, segment.y * height, segment.x * width};
    const auto exists = [&](int axis, const Value& offset) {
      const Dim& extent = code_.schedule.shape()[axis];
      return extent.IsKnownMultipleOf(tile_[axis - 2].outputs)
                 ? true
                 : corner[axis] + offset < code_.Size(extent);
    };
    code_.For(segment.count, [&](const Value& t) {
      const Value direct = IsDirect(segment.slot + t);
      code_.ForEachRun(filters, [&](const Value& k, const Value& mask) {
        const Value from = products_ + ((segment.slot + t) * tiling_.width + k);
        const auto read = [&](int i, int j) {
          return Load(from + (i * tile_[1].points() + j) * product_plane_, code_.lanes);
        };
        TransformGrid(TransformOutput, read, [&](int i, const Values& row) {
          const std::vector<Variable> sums(row.begin(), row.end());
          code_.If(direct, [&] {
            for (int j = 0; j < width; ++j) sums[j].Set(read(i, j));
          });
          for (int j = 0; j < width; ++j) {
            const Value x = t * width + j;
            const Run run{{corner[0], corner[1] + k, corner[2] + i, corner[3] + x}, 1, mask};
            code_.If(results.direct() ? exists(2, i) & exists(3, x) : true,
                     [&] { results.Put(run, i * tiling_.block * width + x, k, *sums[j]); });
          }
        });
      });
    });
    if (results.direct()) return;
    code_.For(Min(y_.out - corner[2], height), [&](const Value& i) {
      results.Flush(
          {Moved(corner, 2, i), filters, {3, Min(x_.out - corner[3], segment.count * width)}},
          i * (tiling_.block * width));
    });
  }

  Code& code_;
  const Node& conv_ = *code_.schedule.anchor;
  const WinogradTile tile_ = *ChooseWinograd(conv_, code_.cpu);
  const Slide y_{code_, WindowOf(conv_)[0]}, x_{code_, WindowOf(conv_)[1]};
  const Tensor& filter_ = conv_.operands[1]->value;
  const int64_t filters_ = filter_.shape[0], channels_ = filter_.shape[1];
  const int64_t points_ = tile_[0].points() * tile_[1].points();
  const int64_t taps_ = tile_[0].taps * tile_[1].taps, pitch_ = Pitch(code_.cpu, channels_);
  // The tiles of an image, and of all.
  const Dim down_ = CeilDiv(conv_.type.shape[2], tile_[0].outputs);
  const Dim across_ = CeilDiv(conv_.type.shape[3], tile_[1].outputs);
  const Dim tiles_ = conv_.type.shape[0] * down_ * across_;
  Tiling tiling_;
  // For each point, a plane with a row for each tile of the block.
  Value factors_, products_;
  Value direct_;  // For each tile, nonzero if it is multiplied directly.
  int64_t factor_plane_, product_plane_;
};

}  // namespace

void EmitWinograd(Code& code) { WinogradConv(code).Emit(); }

}  // namespace detfuse::cpu
