#include "sim/machine/global_races.h"

#include "sim/error.h"

namespace sim {

bool GlobalAccesses::Record(const Access& access, uint64_t allocation) {
  if (access.use == Use::kStrongWrite) {
    with_atomics_.insert(allocation);
    atomic_.push_back(access);
    return true;
  }
  if (access.use == Use::kStrongRead ||
      (access.use == Use::kRead && !with_atomics_.contains(allocation)))
    return false;
  Access* last = ordinary_.empty() ? nullptr : &ordinary_.back();
  if (last && last->address + last->bytes == access.address && last->block == access.block &&
      last->line == access.line) {
    last->bytes += access.bytes;
  } else {
    ordinary_.push_back(access);
  }
  return true;
}

void GlobalAccesses::Append(const GlobalAccesses& other) {
  atomic_.insert(atomic_.end(), other.atomic_.begin(), other.atomic_.end());
  ordinary_.insert(ordinary_.end(), other.ordinary_.begin(), other.ordinary_.end());
}

void GlobalAccesses::Check(const Kernel& kernel, Dim3 grid) const {
  constexpr uint64_t kWidest = 32;
  // Of two different blocks, one is not the ordinary access's.
  std::map<uint64_t, std::pair<const Access*, const Access*>> changers;
  for (const Access& atomic : atomic_) {
    auto& [first, other] = changers.try_emplace(atomic.address, &atomic, &atomic).first->second;
    if (atomic.block != first->block) other = &atomic;
  }
  for (const Access& access : ordinary_) {
    for (auto at = changers.lower_bound(access.address - kWidest);
         at != changers.end() && at->first < access.address + access.bytes; ++at) {
      const Access& atomic =
          *(at->second.first->block == access.block ? at->second.second : at->second.first);
      if (atomic.block == access.block || atomic.address + atomic.bytes <= access.address) continue;
      Fail(kLaunchFailed, "kernel ", kernel.name, ", PTX line ", access.line, ", block ",
           grid.At(access.block).Text(),
           ": global-memory race: ", Writes(access.use) ? "write" : "read", " of address ",
           Hex{atomic.address}, ", which block ", grid.At(atomic.block).Text(),
           " changes atomically at PTX line ", atomic.line);
    }
  }
}

}  // namespace sim
