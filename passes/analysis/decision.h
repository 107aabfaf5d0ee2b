// The answer of every shape and lane check.
#pragma once

#include <string>
#include <vector>

#include "ops/ops.h"
#include "runtime/plan.h"

namespace detfuse {

/// Yes, yes under a guard, or no with a reason.
class [[nodiscard]] Decision {
 public:
  static Decision Yes() { return {}; }
  template <class... Parts>
  static Decision No(const Parts&... reason) {
    Decision decision;
    decision.reason_ = Cat(reason...);
    return decision;
  }

  /// Also needs `condition`: no if that can never hold, a guard if only a call can tell.
  void Require(Condition condition) {
    if (!*this) return;
    const std::optional<bool> holds = condition.Decide();
    if (holds == false) reason_ = condition.Failure();
    if (!holds) guard_.push_back(std::move(condition));
  }

  explicit operator bool() const { return reason_.empty(); }
  const std::string& reason() const { return reason_; }
  const std::vector<Condition>& guard() const { return guard_; }

 private:
  std::string reason_;
  std::vector<Condition> guard_;
};

/// Adds those that `guard` lacks.
inline void AddConditions(std::vector<Condition>& guard, const std::vector<Condition>& conditions) {
  for (const Condition& condition : conditions) {
    const auto same = [&](const Condition& other) {
      return other.value == condition.value && other.relation == condition.relation &&
             other.bound == condition.bound;
    };
    if (std::ranges::none_of(guard, same)) guard.push_back(condition);
  }
}

/// A no that cost speed.
struct Refusal : Reason {
  Refusal(std::string rule, const std::vector<const Node*>& about, std::string reason)
      : Reason{std::move(rule), ListOf(about, [](const Node* node) { return node->op->name; }),
               ListOf(about, [](const Node* node) { return Cat(*node); }), std::move(reason)} {}
};

}  // namespace detfuse
