#include "codegen/cpu/strip_filter.h"

#include "codegen/cpu/math.h"

namespace detfuse::cpu {

Tiling StripTiling(const Node& conv, const Cpu& cpu, bool planar) {
  // More sums than these leave LLVM too few registers for the epilogue.
  constexpr int kMostVectors = 5, kMostSums = 24, kMostPixels = 12;
  const Ints filter = Evaluate(conv.operands[1]->type.shape, {});
  const int64_t filters = filter[0], channels = filter[1];
  Tiling best = ChooseTiling(cpu, Dim::Symbol("pixels"), filters, 1);
  best.rows = std::min(best.rows, kMostSums / best.vectors);
  if (planar || best.panels > 1) return best;
  const Ints& strides = conv.get(attr::kStrides);
  const int64_t depth = channels * filter[2] * filter[3] /
                        (conv.is(op::kConvTranspose) ? strides[0] * strides[1] : 1);
  // In instructions for a pixel. Each round of joining lanes takes 3 for a vector.
  int64_t least = depth * best.vectors, joining = 0;
  for (int together = 2; together <= cpu.lanes && channels % together == 0; together *= 2) {
    joining += 3 * CountTiles(filters * together / 2, cpu.lanes);
    const int vectors = CountTiles(filters * together, cpu.lanes);
    const int64_t cost = depth / together * vectors + joining;
    if (cost >= least || vectors > kMostVectors) continue;
    least = cost;
    best.together = together;
    best.vectors = vectors;
    best.rows = std::min({kMostPixels, kMostSums / vectors, (cpu.registers - 2) / vectors - 1});
  }
  return best;
}

int64_t TapFloats(const Node& conv, const Cpu& cpu, const Tiling& tiling) {
  return conv.operands[1]->value.shape[1] / tiling.together * tiling.vectors * cpu.lanes;
}

Value PlaceStripFilter(Code& code, const Tiling& tiling) {
  const Node& conv = *code.schedule.anchor;
  const Tensor& filter = conv.operands[1]->value;
  const int64_t tap = TapFloats(conv, code.cpu, tiling),
                step = int64_t{tiling.vectors} * code.lanes,
                panel = filter.shape[2] * filter.shape[3] * tap;
  const auto fill = [=](std::byte* to, int) {
    const Ints &shape = filter.shape, &by = filter.strides;
    const int64_t together = tiling.together;
    for (int64_t first = 0; first < shape[0]; first += tiling.width, to += panel * sizeof(float)) {
      const Ints part = {shape[2], shape[3], shape[1] / together, together,
                         std::min(tiling.width, shape[0] - first)};
      const Ints strides = {by[2], by[3], by[1] * together, by[1], by[0]};
      CopyElements(
          {filter.dtype, part, strides, filter.data + first * by[0] * SizeOf(filter.dtype)},
          {DType::kF32, part, {shape[3] * tap, tap, step, 1, together}, to});
    }
  };
  const Dim address =
      code.allocator.constants(conv, Cat("strips ", tiling.together), tiling.panels * panel, fill);
  return code.Pointer(code.Size(address), "float");
}

std::vector<Values> JoinLanes(const Values& sums, const Tiling& tiling) {
  // A pixel with one vector leaves most of it idle as its lanes are joined, so such pixels share.
  const bool share = tiling.vectors == 1 && tiling.together > 1;
  const Values shared = share ? AddNeighbours(sums, tiling.together) : Values();
  const int lanes = sums[0].lanes, each = lanes / tiling.together;
  std::vector<Values> pixels;
  for (auto first = sums.begin(); first != sums.end(); first += tiling.vectors) {
    const int i = pixels.size();
    const auto own = [&](int lane) { return i % tiling.together * each + lane % each; };
    pixels.push_back(share ? Values{Shuffle(shared[i / tiling.together], 0.0, lanes, own)}
                           : AddNeighbours({first, first + tiling.vectors}, tiling.together));
  }
  return pixels;
}

}  // namespace detfuse::cpu
