#include "codegen/cpu/product.h"

#include <cmath>

namespace detfuse::cpu {

namespace {

// A word's elements, in lanes of their own.
Value Unpacked(const Value& words, int each) {
  const std::string element = Cat("i", 32 / each);
  return words.function->Define(element, words.lanes * each,
                                Cat("bitcast <", words.lanes, " x i32> ", words.name, " to <",
                                    words.lanes * each, " x ", element, ">"));
}

// The sums of the products of neighbouring 16-bit lanes.
Value MultiplyPairs(Code& code, const Value& a, const Value& b) {
  if (code.lanes > 4) {
    return code.Call("i32", code.lanes,
                     code.lanes == 16 ? "x86.avx512.pmaddw.d.512" : "x86.avx2.pmadd.wd", {a, b});
  }
  const Value products = Cast("sext", a, "i32") * Cast("sext", b, "i32");
  const auto every_other = [&](int first) {
    return Shuffle(products, products, code.lanes, [&](int i) { return 2 * i + first; });
  };
  return every_other(0) + every_other(1);
}

// LLVM would otherwise regroup the additions of several steps, and run out of registers.
Value Pinned(const Value& sum) {
  if (sum.lanes == 4) return sum;
  const std::string type = Cat("<", sum.lanes, " x i32>");
  return sum.function->Define("i32", sum.lanes,
                              Cat("call ", type, R"( asm "", "=v,0"()", type, " ", sum.name,
                                  ") memory(none) nounwind willreturn"));
}

}  // namespace

Value Accumulate(Code& code, Word word, const Value& left, const Value& weights, const Value& sum) {
  if (word == Word::kFloat) return MulAdd(left, weights, sum);
  const int lanes = code.lanes, each = ElementsIn(word);
  if (HasVnni(code.cpu)) {
    return code.Call(
        "i32", lanes,
        Cat("x86.avx512.", word == Word::kBytes ? "vpdpbusd." : "vpdpwssd.", lanes * 32),
        {sum, left, weights});
  }
  const Value a = Unpacked(left, each), b = Unpacked(weights, each);
  if (word == Word::kShorts) return Pinned(sum + MultiplyPairs(code, a, b));
  const Value pairs = code.Call(
      "i16", 2 * lanes, lanes == 16 ? "x86.avx512.pmaddubs.w.512" : "x86.avx2.pmadd.ub.sw", {a, b});
  return Pinned(sum + MultiplyPairs(code, pairs, code.Typed(1, "i16", 2 * lanes)));
}

Tiling ChooseTiling(const Cpu& cpu, const Dim& rows, int64_t filters, int64_t most_rows,
                    Word word) {
  constexpr int kMaxRows = 12, kMaxVectors = 8, kLatency = 8, kManyRows = 1 << 20,
                kFewestItems = 32;
  const int64_t count = std::max<int64_t>(rows.constant().value_or(kManyRows), 1);
  // For a broadcast, a product that is not fused, and the ones that add pairs of bytes' products.
  const bool fused = word == Word::kFloat ? cpu.lanes > 4 : HasVnni(cpu);
  const int spare = fused ? 1 : word == Word::kBytes ? 3 : 2;
  Tiling best{};
  double least = INFINITY;
  for (int vectors = 1; vectors <= kMaxVectors; ++vectors) {
    const int64_t panels = CountTiles(filters, vectors * cpu.lanes);
    for (int m = 1; m <= kMaxRows && (m + 1) * vectors + spare <= cpu.registers; ++m) {
      // Cycles for its multiply-adds or its loads, and a little for its traffic from the caches.
      const double step = std::max({m * vectors, m + vectors, kLatency}) + 0.3 * vectors + 0.15 * m;
      if (const double cost = step * panels * CountTiles(count, m); cost < least) {
        least = cost;
        best = {m, vectors, vectors * cpu.lanes, panels, 0, word};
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
  const std::vector<Variable> sums =
      Variables(tiling.rows * tiling.vectors,
                code.Typed(0, tiling.word == Word::kFloat ? "float" : "i32", code.lanes));
  // Step `first + k`.
  const auto step = [&](const Value& first, int k) {
    const Value moved = first * factors.depth_pitch, panel = factors.panel + first * tiling.width;
    const Value left = factors.rows.empty() ? factors.left + moved : Value();
    Values weights;
    for (int j = 0; j < tiling.vectors; ++j)
      weights.push_back(Load(panel + (k * tiling.width + j * code.lanes), code.lanes));
    for (int i = 0; i < tiling.rows; ++i) {
      const Value word =
          Load(factors.rows.empty() ? left + (i * factors.row_pitch + k * factors.depth_pitch)
                                    : factors.rows[i] + moved + k * factors.depth_pitch);
      const Value factor = code.Typed(word, word.scalar, code.lanes);
      for (int j = 0; j < tiling.vectors; ++j) {
        const Variable& sum = sums[i * tiling.vectors + j];
        sum.Set(Accumulate(code, tiling.word, factor, weights[j], *sum));
      }
    }
  };
  const int64_t rounds = factors.most_depth / factors.unroll;
  code.For(factors.depth / factors.unroll, [&](const Value& round) {
    for (const Stream& stream : factors.streams) {
      const int64_t each = CountTiles(stream.lines, rounds),
                    needed = CountTiles(stream.lines, each);
      const Value first = stream.first + (needed == rounds ? round : Min(round, needed - 1)) *
                                             (stream.pitch * each);
      for (int i = 0; i < each; ++i) Prefetch(first + stream.pitch * i);
    }
    for (int k = 0; k < factors.unroll; ++k) step(round * factors.unroll, k);
  });
  if (factors.ragged) {
    code.For(factors.depth / factors.unroll * factors.unroll, factors.depth, 1,
             [&](const Value& k) { step(k, 0); });
  }
  return ListOf(sums, &Variable::operator*);
}

}  // namespace detfuse::cpu
