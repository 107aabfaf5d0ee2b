#include "codegen/memory.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/container/flat_hash_map.h"

namespace detfuse {
namespace {

// Which of the last few steps each one follows, directly or not. Earlier ones all count as
// followed.
class Ancestry {
 public:
  void Set(int step, const std::set<int>& after) {
    masks_.resize(step + 1);
    for (const int earlier : after) {
      const int distance = step - earlier;
      if (distance > 0 && distance < kWindow) masks_[step] |= (masks_[earlier] | 1) << distance;
    }
  }
  bool Follows(int step, int earlier) const {
    return step - earlier >= kWindow || (masks_[step] >> (step - earlier) & 1) != 0;
  }
  /// `after`, without the steps that others in it follow.
  std::vector<int> Direct(int step, const std::set<int>& after) const {
    std::vector<int> direct;
    uint64_t implied = 0;
    for (const int earlier : std::views::reverse(after)) {
      const int distance = step - earlier;
      if (distance >= kWindow || (implied >> distance & 1) == 0) direct.push_back(earlier);
      if (distance < kWindow) implied |= masks_[earlier] << distance;
    }
    return {direct.rbegin(), direct.rend()};
  }

 private:
  static constexpr int kWindow = 64;
  std::vector<uint64_t> masks_;
};

struct Life {
  std::vector<int> writers, users;  // Steps, in order.
  bool placed = false;
  int previous = -1;  // The buffer that had its slot before.
};

}  // namespace

void PlanMemory(const std::vector<BufferUse>& uses, Plan& plan) {
  std::vector<Life> lives(plan.buffers.size());
  for (Buffer& buffer : plan.buffers) buffer.scratch = true;
  for (int step = 0; step < std::ssize(uses); ++step) {
    for (const auto* buffers : {&uses[step].reads, &uses[step].writes, &uses[step].scratch}) {
      for (const int buffer : *buffers) {
        lives[buffer].users.push_back(step);
        if (buffers != &uses[step].reads) lives[buffer].writers.push_back(step);
        if (buffers != &uses[step].scratch) plan.buffers[buffer].scratch = false;
      }
    }
  }

  std::vector<int> tenants;  // The latest buffer in each slot.
  absl::flat_hash_map<std::string, std::vector<int>> boundary_writers;
  Ancestry ancestry;
  for (int step = 0; step < std::ssize(uses); ++step) {
    const BufferUse& use = uses[step];
    std::set<int> after;
    const auto follow = [&](const std::vector<int>& steps) {
      after.insert(steps.begin(), std::ranges::lower_bound(steps, step));
    };
    for (const int buffer : use.reads) follow(lives[buffer].writers);
    for (const std::string& port : use.boundary_reads) follow(boundary_writers[port]);
    for (const std::string& port : use.boundary_writes) boundary_writers[port].push_back(step);
    ancestry.Set(step, after);

    const auto over = [&](int user) {
      return user < step && (plan.on_cpu() || ancestry.Follows(step, user));
    };
    for (const auto* buffers : {&use.writes, &use.scratch}) {
      for (const int buffer : *buffers) {
        Life& life = lives[buffer];
        if (!std::exchange(life.placed, true)) {
          // A free slot, and if possible one that has held this size.
          const auto fit = [&](int tenant) {
            if (!std::ranges::all_of(std::views::reverse(lives[tenant].users), over)) return 0;
            return plan.buffers[tenant].bytes == plan.buffers[buffer].bytes ? 2 : 1;
          };
          auto slot = std::ranges::max_element(tenants, {}, fit);
          if (slot == tenants.end() || fit(*slot) == 0) slot = tenants.insert(tenants.end(), -1);
          life.previous = std::exchange(*slot, buffer);
          plan.buffers[buffer].slot = slot - tenants.begin();
        }
        if (life.previous >= 0) follow(lives[life.previous].users);
      }
    }
    ancestry.Set(step, after);
    plan.steps[step].after = ancestry.Direct(step, after);
  }
}

}  // namespace detfuse
