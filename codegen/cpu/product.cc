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

// The sums of the products of neighbouring bytes, in 16 bits.
Value MultiplyBytes(Code& code, const Value& left, const Value& weights) {
  return code.Call("i16", 2 * code.lanes,
                   code.lanes == 16 ? "x86.avx512.pmaddubs.w.512" : "x86.avx2.pmadd.ub.sw",
                   {Unpacked(left, 4), Unpacked(weights, 4)});
}

Value AddPairs(Code& code, const Value& pairs, const Value& sum) {
  return Pinned(sum + MultiplyPairs(code, pairs, code.Typed(1, "i16", pairs.lanes)));
}

// Step `first + k` of row `i`.
Value LeftAt(const Factors& factors, int i, const Value& first, int k) {
  const Value moved = first * factors.depth_pitch;
  if (!factors.rows.empty()) return factors.rows[i] + moved + k * factors.depth_pitch;
  return factors.left + moved + (i * factors.row_pitch + k * factors.depth_pitch);
}

}  // namespace

Value Accumulate(Code& code, Word word, const Value& left, const Value& weights, const Value& sum) {
  if (word == Word::kFloat) return MulAdd(left, weights, sum);
  const int lanes = code.lanes;
  if (code.cpu.has_vnni()) {
    return code.Call(
        "i32", lanes,
        Cat("x86.avx512.", word == Word::kBytes ? "vpdpbusd." : "vpdpwssd.", lanes * 32),
        {sum, left, weights});
  }
  if (word != Word::kShorts) return AddPairs(code, MultiplyBytes(code, left, weights), sum);
  return Pinned(sum + MultiplyPairs(code, Unpacked(left, 2), Unpacked(weights, 2)));
}

Tiling ChooseTiling(const Cpu& cpu, const Dim& rows, int64_t filters, int64_t most_rows,
                    Word word) {
  constexpr int kMaxRows = 12, kMaxVectors = 8, kLatency = 8, kManyRows = 1 << 20,
                kFewestItems = 32;
  const int64_t count = std::max<int64_t>(rows.constant().value_or(kManyRows), 1);
  // For a broadcast, a product that is not fused, and the ones that add pairs of bytes' products.
  const bool fused = word == Word::kFloat ? cpu.lanes > 4 : cpu.has_vnni();
  const int steps = word == Word::kPairedBytes ? 2 : 1;
  const int spare = fused ? 1 : word == Word::kShorts || word == Word::kFloat ? 2 : 2 + steps;
  Tiling best{};
  double least = INFINITY;
  for (int vectors = 1; vectors <= kMaxVectors; ++vectors) {
    const int64_t panels = CountTiles(filters, vectors * cpu.lanes);
    for (int m = 1; m <= kMaxRows && (m + steps) * vectors + spare <= cpu.registers; ++m) {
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
      !factors.sums.empty()
          ? factors.sums
          : Variables(tiling.rows * tiling.vectors,
                      code.Typed(0, tiling.word == Word::kFloat ? "float" : "i32", code.lanes));
  const auto weights_at = [&](const Value& row) {
    Values weights;
    for (int j = 0; j < tiling.vectors; ++j)
      weights.push_back(Load(row + j * code.lanes, code.lanes));
    return weights;
  };
  const auto row_of = [&](const Value& first, int k) {
    return factors.panel + first * tiling.width + k * tiling.width;
  };
  const auto spread = [&](int i, const Value& first, int k) {
    const Value words = Load(LeftAt(factors, i, first, k), tiling.together);
    return Shuffle(words, words, code.lanes, [&](int lane) { return lane % tiling.together; });
  };
  const auto step = [&](const Value& first, int k, const Value& row) {
    const Values weights = weights_at(row);
    for (int i = 0; i < tiling.rows; ++i) {
      const Value factor = spread(i, first, k);
      for (int j = 0; j < tiling.vectors; ++j) {
        const Variable& sum = sums[i * tiling.vectors + j];
        sum.Set(Accumulate(code, tiling.word, factor, weights[j], *sum));
      }
    }
  };
  const auto two_steps = [&](const Value& first, int k) {
    const Values even = weights_at(row_of(first, k)), odd = weights_at(row_of(first, k + 1));
    for (int i = 0; i < tiling.rows; ++i) {
      const Value a = spread(i, first, k), b = spread(i, first, k + 1);
      for (int j = 0; j < tiling.vectors; ++j) {
        const Variable& sum = sums[i * tiling.vectors + j];
        const Value pairs = MultiplyBytes(code, a, even[j]);
        sum.Set(AddPairs(code, pairs + MultiplyBytes(code, b, odd[j]), *sum));
      }
    }
  };
  const bool paired = tiling.word == Word::kPairedBytes;
  const int64_t rounds = factors.most_depth / factors.unroll;
  code.For(factors.depth / factors.unroll, [&](const Value& round) {
    for (const Stream& stream : factors.streams) {
      const int64_t each = CountTiles(stream.lines, rounds),
                    needed = CountTiles(stream.lines, each);
      const Value first = stream.first + (needed == rounds ? round : Min(round, needed - 1)) *
                                             (stream.pitch * each);
      for (int i = 0; i < each; ++i) Prefetch(first + stream.pitch * i);
    }
    const Value first = round * factors.unroll;
    for (int k = 0; k < factors.unroll; k += paired ? 2 : 1)
      paired ? two_steps(first, k) : step(first, k, row_of(first, k));
  });
  if (factors.ragged) {
    code.For(factors.depth / factors.unroll * factors.unroll, factors.depth, 1,
             [&](const Value& k) { step(k, 0, row_of(k, 0)); });
  }
  code.For(factors.stray_count, [&](const Value& i) {
    const Value stray = factors.strays + i * (tiling.width + 1);
    step(Cast("sext", Load(stray), "i64"), 0, stray + 1);
  });
  return ListOf(sums, &Variable::operator*);
}

Values MultiplyByVector(Code& code, const Tiling& tiling, const Factors& factors) {
  const std::vector<Variable> sums = Variables(tiling.rows, code.Splat(0));
  const auto step = [&](const Value& k, const Value& mask) {
    const Value weights = Load(factors.panel + k, code.lanes, mask);
    for (int i = 0; i < tiling.rows; ++i)
      sums[i].Set(MulAdd(Load(LeftAt(factors, i, k, 0), code.lanes, mask), weights, *sums[i]));
  };
  const Value whole = factors.depth / code.lanes * code.lanes;
  code.For(0, whole, code.lanes, [&](const Value& k) { step(k, true); });
  code.If(whole < factors.depth, [&] { step(whole, code.Mask(factors.depth - whole)); });
  return ListOf(sums, [&](const Variable& sum) {
    return code.Typed(Reduce("fadd", *sum), "float", code.lanes);
  });
}

}  // namespace detfuse::cpu
