#include "codegen/cpu/results.h"

#include "codegen/cpu/math.h"

namespace detfuse::cpu {
namespace {

// An anchor repeats its epilogue for every vector that it holds, so that must be short.
bool RunsInRegisters(const Schedule& schedule) {
  constexpr size_t kMaxOps = 12;
  const auto whole_vectors = [](const Access& access) {
    return access.lanes > 1 || access.view.shape[1] == 1 || access.view.strides[1] == 0;
  };
  const Section& body = schedule.body;
  return schedule.branches.empty() && body.nodes.size() <= kMaxOps &&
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
  if (!direct_) return Store(At(slot, column), value);
  EmitSection(code_, code_.schedule.body, run, value);
}

void Results::Flush(const Region& region, const Value& slot) const {
  if (direct_) return;
  const Schedule& schedule = code_.schedule;
  const auto from = [&](const Value& column) -> Given {
    return [&, column](const Run&, const Value& i, const Value& j) {
      return Round(Load(At(slot + j, column + i), code_.lanes), schedule.anchor->type.dtype);
    };
  };
  if (!schedule.body.stores.empty()) EmitTileLoop(code_, schedule.body, region, from(0));
  for (const Section& branch : schedule.branches) {
    const Ints& range = branch.nodes[0]->get(attr::kRange);
    const Value low = Max(region.at[1], range[0]),
                high = Min(region.at[1] + region.first.count, range[1]);
    Region own = region;
    own.at[1] = low - range[0];
    own.first = {1, high - low, range[0] % code_.lanes == 0 && range[1] % code_.lanes == 0};
    code_.If(low < high, [&] { EmitTileLoop(code_, branch, own, from(low - region.at[1])); });
  }
}

}  // namespace detfuse::cpu
