// `Status` and `StatusOr` for the runtime library, which may not need Abseil's. They have as much
// of Abseil's interface as `runtime/` uses.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

namespace detfuse {

enum class StatusCode {
  kOk = 0,
  kCancelled = 1,
  kInvalidArgument = 3,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15
};

class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string_view message) : code_(code), message_(message) {}

  bool ok() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  const std::string& message() const { return message_; }
  void Update(const Status& other) {
    if (ok()) *this = other;
  }
  void IgnoreError() const {}

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

template <class T>
class [[nodiscard]] StatusOr : public std::optional<T> {
 public:
  StatusOr(Status status) : status_(std::move(status)) {}
  template <class Value>
    requires std::is_convertible_v<Value, T>
  StatusOr(Value&& value) : std::optional<T>(std::in_place, std::forward<Value>(value)) {}

  bool ok() const { return status_.ok(); }
  const Status& status() const { return status_; }

 private:
  Status status_;
};

}  // namespace detfuse
