// The answer of every check that may depend on the symbols' values.
#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "runtime/dim.h"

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

  /// Also needs `condition`: no if that can never hold, a guard if only a call can tell. The first
  /// no stays.
  void Require(Condition condition) {
    if (!*this) return;
    const std::optional<bool> holds = condition.Decide();
    if (holds == false) reason_ = condition.Failure();
    if (!holds) guard_.push_back(std::move(condition));
  }

  explicit operator bool() const { return reason_.empty(); }
  const std::string& reason() const { return reason_; }
  const std::vector<Condition>& guard() const { return guard_; }
  Status status() const { return *this ? OkStatus() : InvalidArgumentError(reason_); }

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

}  // namespace detfuse
