#include "codegen/cpu/results.h"

#include "codegen/cpu/math.h"

namespace detfuse::cpu {
namespace {

// So few channels would leave most lanes idle, so the section's vectors run along the rows.
bool RunsAlongRows(const Section& section) {
  constexpr int64_t kFewChannels = 4;
  return section.shape[1].constant().value_or(kMaxExtent) <= kFewChannels &&
         section.shape[3] != 1 &&
         std::ranges::all_of(section.stores, [](const Access& store) { return store.lanes == 1; });
}

// An anchor repeats its epilogue for every vector that it holds, so that must be short.
bool RunsInRegisters(const Schedule& schedule) {
  constexpr size_t kMaxOps = 12;
  const auto whole_vectors = [](const Access& access) {
    return access.lanes > 1 || access.view.shape[1] == 1 || access.view.strides[1] == 0;
  };
  const Section& body = schedule.body;
  return schedule.branches.empty() && !RunsAlongRows(body) && body.nodes.size() <= kMaxOps &&
         std::ranges::all_of(body.loads, whole_vectors) &&
         std::ranges::all_of(body.stores, whole_vectors);
}

}  // namespace

Results::Results(Code& code, const Dim& slots, int64_t width)
    : code_(code),
      width_(width),
      direct_(RunsInRegisters(code.schedule)),
      accumulators_(code.Scratch(slots * width + code.lanes)) {}

void Results::Put(const Run& run, const Value& slot, const Value& column,
                  const Value& value) const {
  if (!direct_) {
    const int lanes = std::min<int64_t>(width_, code_.lanes);
    return Store(At(slot, column),
                 lanes == value.lanes ? value : Shuffle(value, value, lanes, std::identity()));
  }
  EmitSection(code_, code_.schedule.body, run, value);
}

void Results::Flush(const Region& region, const Value& slot) const {
  if (direct_) return;
  const Schedule& schedule = code_.schedule;
  const auto finish = [&](Section section, const Region& part, const Value& column) {
    const Memory tile{At(slot, column), DType::kF32, {1, width_}};
    const auto sums = [&](const Run& run) {
      return Round(code_.Read(tile, run), schedule.anchor->type.dtype);
    };
    if (!RunsAlongRows(section)) {
      return EmitTileLoop(code_, section, part, [&](const Run&, const Value& i, const Value& j) {
        return sums({{i, j}, 0});
      });
    }
    for (Access& load : section.loads) load.lanes = 1;  // They were along the channels.
    code_.For(part.first.count, [&](const Value& i) {
      code_.ForEachRun(part.second, [&](const Value& j, const Value& mask) {
        const Run run{Moved(Moved(part.at, 1, i), 3, j * part.step), 3, mask, part.step};
        EmitSection(code_, section, run, sums({{i, j}, 1, mask}));
      });
    });
  };
  if (!schedule.body.stores.empty()) finish(schedule.body, region, 0);
  for (const Section& branch : schedule.branches) {
    const Ints& range = branch.nodes[0]->get(attr::kRange);
    const Value low = Max(region.at[1], range[0]),
                high = Min(region.at[1] + region.first.count, range[1]);
    Region own = region;
    own.at[1] = low - range[0];
    own.first = {1, high - low, range[0] % code_.lanes == 0 && range[1] % code_.lanes == 0};
    code_.If(low < high, [&] { finish(branch, own, low - region.at[1]); });
  }
}

}  // namespace detfuse::cpu
