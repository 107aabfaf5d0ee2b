#include "codegen/memory.h"

#include <algorithm>
#include <set>

namespace detfuse {

void PlanMemory(const std::vector<BufferUse>& uses, Plan& plan) {
  struct Life {
    std::vector<int> writers, users;  // Steps, in order.
    bool placed = false;
  };
  std::vector<Life> lives(plan.buffers.size());
  for (int step = 0; step < std::ssize(uses); ++step) {
    for (const int buffer : uses[step].reads) lives[buffer].users.push_back(step);
    for (const int buffer : uses[step].writes) {
      lives[buffer].users.push_back(step);
      lives[buffer].writers.push_back(step);
    }
  }

  std::vector<int> tenants;                     // The latest buffer in each slot.
  std::vector<int> previous(lives.size(), -1);  // The buffer that had each one's slot before.
  for (int step = 0; step < std::ssize(uses); ++step) {
    std::set<int> after;
    for (const int buffer : uses[step].reads) {
      after.insert(lives[buffer].writers.begin(), lives[buffer].writers.end());
    }
    for (const int buffer : uses[step].writes) {
      if (!std::exchange(lives[buffer].placed, true)) {
        // A free slot, and if possible one that has held this size.
        const auto fit = [&](int tenant) {
          if (lives[tenant].users.back() >= step) return 0;
          return plan.buffers[tenant].bytes == plan.buffers[buffer].bytes ? 2 : 1;
        };
        auto slot = std::ranges::max_element(tenants, {}, fit);
        if (slot == tenants.end() || fit(*slot) == 0) slot = tenants.insert(tenants.end(), -1);
        previous[buffer] = std::exchange(*slot, buffer);
        plan.buffers[buffer].slot = slot - tenants.begin();
      }
      if (const int before = previous[buffer]; before >= 0) {
        after.insert(lives[before].users.begin(), lives[before].users.end());
      }
    }
    plan.steps[step].after.assign(after.begin(), after.lower_bound(step));
  }
}

}  // namespace detfuse
