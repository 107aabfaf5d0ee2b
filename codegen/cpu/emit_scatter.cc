#include "codegen/cpu/indexing.h"

namespace detfuse::cpu {
namespace {

// The indices from `starts` up to `ends`.
struct Box {
  Values starts, ends;
};

// Calls `body` for each vector along `along`, or each element if there is no such axis. The other
// axes go in row-major order.
void ForEachIn(Code& code, const Box& box, std::optional<int> along,
               const std::function<void(const Run&)>& body, Values at = {}) {
  const int axis = at.size();
  if (axis < std::ssize(box.starts)) {
    const auto go_on = [&](const Value& index) {
      Values further = at;
      further.push_back(index);
      ForEachIn(code, box, along, body, further);
    };
    return axis == along ? go_on(box.starts[axis])
                         : code.For(box.starts[axis], box.ends[axis], 1, go_on);
  }
  if (!along) return body({at, 0});
  // A masked vector costs more, so only the last is one.
  const Value count = box.ends[*along] - box.starts[*along], whole = count - count % code.lanes;
  code.For(0, whole, code.lanes, [&](const Value& i) { body({Moved(at, *along, i), *along}); });
  code.If(whole < count,
          [&] { body({Moved(at, *along, whole), *along, code.Mask(count - whole)}); });
}

// The result is cut along its first axis that is not indexed, into slabs with long stretches of
// memory.
Box TakeSlab(Code& code) {
  constexpr int64_t kShortestStretch = 4096, kUnknownExtent = 64;
  const Schedule& schedule = code.schedule;
  const Shape &shape = schedule.shape(), &strides = schedule.body.stores[0].view.defaults.strides;
  Box slab{Values(shape.size(), 0), code.Sizes(shape)};
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (IsIndexed(*schedule.anchor, axis) || shape[axis] == 1) continue;
    const int64_t stride = std::max<int64_t>(strides[axis].constant().value_or(kUnknownExtent), 1);
    const Chunk chunk = code.TakeChunk(axis, shape[axis], CountTiles(kShortestStretch, stride));
    slab.starts[axis] = chunk.start;
    slab.ends[axis] = chunk.start + chunk.count;
    return slab;
  }
  code.TakeComponent(Min(Product(shape), 1));
  return slab;
}

}  // namespace

void EmitScatter(Code& code) {
  const Schedule& schedule = code.schedule;
  const Node& scatter = *schedule.anchor;
  const int along = schedule.axis;
  const Memory x = code.MemoryOf(schedule.anchor_loads[0], along),
               updates = code.MemoryOf(schedule.anchor_loads[1], along),
               result = code.MemoryOf(schedule.body.stores[0], along);
  Box box = TakeSlab(code);
  ForEachIn(code, box, along, [&](const Run& run) { code.Write(result, run, code.Read(x, run)); });

  const Values extents = code.Sizes(schedule.anchor_loads[1].view.shape);
  for (int axis = 0; axis < std::ssize(extents); ++axis)
    box.ends[axis] = IsIndexed(scatter, axis) ? extents[axis] : Min(box.ends[axis], extents[axis]);
  const bool rows = ScattersRows(schedule, along) && schedule.shape()[along] != 1;
  const auto read = [&](const Memory& memory, const Run& run) {
    return rows ? code.Read(memory, run) : ReadOne(memory, run.at);
  };
  ForEachIn(code, box, rows ? std::optional(along) : std::nullopt, [&](const Run& run) {
    Run place = run;
    Value inside = true;
    for (int64_t axis = scatter.get(attr::kAxis);
         const Access& indices : ScatterIndices(schedule)) {
      place.at[axis] = ReadOne(code.MemoryOf(indices, along), run.at);
      inside = inside & Wrap(place.at[axis], code.Size(schedule.shape()[axis]));
      ++axis;
    }
    CheckIndices(code, inside);
    code.If(inside, [&] {
      Value value = read(updates, run);
      if (const auto step = StepOf(scatter.get(attr::kScatterMode)))
        value = Compute({*step, {Formula::Operand(0), Formula::Operand(1)}},
                        {read(result, place), value});
      rows ? code.Write(result, place, value) : WriteOne(result, place.at, value);
    });
  });
}

}  // namespace detfuse::cpu
