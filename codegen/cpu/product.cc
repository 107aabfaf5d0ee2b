#include "codegen/cpu/product.h"

#include <cmath>

namespace detfuse::cpu {

Tiling ChooseTiling(const Cpu& cpu, const Dim& rows, int64_t filters, int64_t most_rows) {
  constexpr int kMaxRows = 12, kMaxVectors = 8, kLatency = 8, kManyRows = 1 << 20,
                kFewestItems = 16;
  const int64_t count = std::max<int64_t>(rows.constant().value_or(kManyRows), 1);
  const int spare = cpu.lanes == 4 ? 2 : 1;  // For a broadcast, and a product that is not fused.
  Tiling best{};
  double least = INFINITY;
  for (int vectors = 1; vectors <= kMaxVectors; ++vectors) {
    const int64_t panels = CountTiles(filters, vectors * cpu.lanes);
    for (int m = 1; m <= kMaxRows && (m + 1) * vectors + spare <= cpu.registers; ++m) {
      // Cycles for its multiply-adds or its loads, and a little for its traffic from the caches.
      const double step = std::max({m * vectors, m + vectors, kLatency}) + 0.3 * vectors + 0.15 * m;
      if (const double cost = step * panels * CountTiles(count, m); cost < least) {
        least = cost;
        best = {m, vectors, vectors * cpu.lanes, panels};
      }
    }
  }
  // Blocks of about one size, and enough of them to share out.
  const int64_t passes = CountTiles(count, best.rows);
  const int64_t blocks =
      std::max(CountTiles(passes, std::max<int64_t>(most_rows / best.rows, 1)),
               std::min(CountTiles(kFewestItems, best.panels), CountTiles(passes, 4)));
  best.block = CountTiles(passes, blocks) * best.rows;
  return best;
}

int64_t Pitch(const Cpu& cpu, int64_t count) {
  return (CountTiles(count + cpu.lanes, kLineFloats) | 1) * kLineFloats;
}

Stream ShareOfPanel(const Tiling& tiling, const Value& next, int64_t depth, const Value& pass) {
  return {next + Min(pass, CountTiles(tiling.width, kLineFloats) - 1) * (depth * kLineFloats),
          kLineFloats, depth};
}

Values Multiply(Code& code, const Tiling& tiling, const Factors& factors) {
  const std::vector<Variable> sums = Variables(tiling.rows * tiling.vectors, code.Splat(0));
  const auto step = [&](const Value& left, const Value& panel, int k) {
    Values weights;
    for (int j = 0; j < tiling.vectors; ++j)
      weights.push_back(Load(panel + (k * tiling.width + j * code.lanes), code.lanes));
    for (int i = 0; i < tiling.rows; ++i) {
      const Value factor = code.Typed(
          Load(left + (i * factors.row_pitch + k * factors.depth_pitch)), "float", code.lanes);
      for (int j = 0; j < tiling.vectors; ++j) {
        const Variable& sum = sums[i * tiling.vectors + j];
        sum.Set(MulAdd(factor, weights[j], *sum));
      }
    }
  };
  const int64_t rounds = factors.most_depth / factors.unroll;
  code.For(factors.depth / factors.unroll, [&](const Value& round) {
    const Value left = factors.left + round * (factors.unroll * factors.depth_pitch);
    const Value panel = factors.panel + round * (factors.unroll * tiling.width);
    for (const Stream& stream : factors.streams) {
      const int64_t each = CountTiles(stream.lines, rounds),
                    needed = CountTiles(stream.lines, each);
      const Value first = stream.first + (needed == rounds ? round : Min(round, needed - 1)) *
                                             (stream.pitch * each);
      for (int i = 0; i < each; ++i) Prefetch(first + stream.pitch * i);
    }
    for (int k = 0; k < factors.unroll; ++k) step(left, panel, k);
  });
  if (factors.ragged) {
    code.For(factors.depth / factors.unroll * factors.unroll, factors.depth, 1,
             [&](const Value& k) {
               step(factors.left + k * factors.depth_pitch, factors.panel + k * tiling.width, 0);
             });
  }
  return ListOf(sums, &Variable::operator*);
}

}  // namespace detfuse::cpu
