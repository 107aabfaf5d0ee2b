// Statuses and the text that goes into them.
#pragma once

#include <charconv>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef DETFUSE_STANDALONE
#include "base/plain_status.h"
#else
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#endif

namespace detfuse {

#ifndef DETFUSE_STANDALONE
using Status = absl::Status;
using StatusCode = absl::StatusCode;
template <class T>
using StatusOr = absl::StatusOr<T>;
#endif

namespace internal {

/// A number's text.
struct Digits {
  char text[24];
  size_t size;

  operator std::string_view() const { return {text, size}; }  // NOLINT(google-explicit-constructor)
};

/// Something that converts to a string view, for as long as `part` lasts.
template <class T>
auto TextOf(const T& part) {
  if constexpr (std::is_same_v<T, char>) {
    return std::string_view(&part, 1);
  } else if constexpr (std::is_convertible_v<T, std::string_view>) {
    return std::string_view(part);
  } else if constexpr (std::is_arithmetic_v<T>) {
    Digits digits;
    char *first = digits.text, *last = std::end(digits.text);
    if constexpr (std::is_integral_v<T>) {
      digits.size = std::to_chars(first, last, +part).ptr - first;
    } else {
      digits.size = std::to_chars(first, last, part, std::chars_format::general, 6).ptr - first;
    }
    return digits;
  } else if constexpr (requires { part.substr(0); }) {
    return std::string_view(part.data(), part.size());
  } else {
    return ToString(part);
  }
}

inline std::string Concatenate(std::initializer_list<std::string_view> parts) {
  size_t size = 0;
  for (const std::string_view part : parts) size += part.size();
  std::string text(size, '\0');
  char* to = text.data();
  for (const std::string_view part : parts) to += part.copy(to, part.size());
  return text;
}

}  // namespace internal

/// Concatenates strings, numbers and anything with a `ToString` overload. Ignores the locale.
template <class... Parts>
std::string Cat(const Parts&... parts) {
  return internal::Concatenate({std::string_view(internal::TextOf(parts))...});
}

/// `format` may be a pointer to a member.
template <class Range, class Format = std::identity>
std::string Join(const Range& range, std::string_view separator, const Format& format = {}) {
  std::string text;
  std::string_view before;
  for (const auto& item : range) {
    text += std::exchange(before, separator);
    text += std::string_view(internal::TextOf(std::invoke(format, item)));
  }
  return text;
}

/// `[1,2,3]`.
template <class Range>
std::string Bracketed(const Range& range) {
  return Cat("[", Join(range, ","), "]");
}

/// `text` in double quotes, with quotes, backslashes and control characters escaped.
std::string Quoted(std::string_view text);

// Abseil's functions, with a message in parts. They also serve the runtime library, which lacks it.

inline Status OkStatus() { return {}; }

template <StatusCode kCode>
inline constexpr auto kErrorOf = [](const auto&... parts) { return Status(kCode, Cat(parts...)); };
/// The caller's model, tensors or options are at fault.
inline constexpr auto InvalidArgumentError = kErrorOf<StatusCode::kInvalidArgument>;
/// The machine lacks something: a driver, a compiler, memory, a writable folder.
inline constexpr auto UnavailableError = kErrorOf<StatusCode::kUnavailable>;
/// Data are not what they should be: a damaged file, or a kernel's result.
inline constexpr auto DataLossError = kErrorOf<StatusCode::kDataLoss>;
/// detfuse itself is at fault.
inline constexpr auto InternalError = kErrorOf<StatusCode::kInternal>;
inline constexpr auto CancelledError = kErrorOf<StatusCode::kCancelled>;

/// `status` with `where: ` before its message. OK stays OK.
Status Annotate(const Status& status, std::string_view where);

template <class T>
StatusOr<T> Annotate(StatusOr<T> result, std::string_view where) {
  if (result.ok()) return result;
  return Annotate(result.status(), where);
}

/// As `ListOf`, for a function that may fail. It stops at the first failure.
template <class Range, class Function>
auto TryListOf(const Range& items, const Function& function)
    -> StatusOr<std::vector<typename decltype(function(*std::begin(items)))::value_type>> {
  std::vector<typename decltype(function(*std::begin(items)))::value_type> all;
  for (const auto& item : items) {
    auto result = function(item);
    if (!result.ok()) return result.status();
    all.push_back(*std::move(result));
  }
  return all;
}

}  // namespace detfuse

#define RETURN_IF_ERROR(expression)                                              \
  do {                                                                           \
    if (::detfuse::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)

#define DETFUSE_PASTE_(a, b) a##b
#define DETFUSE_PASTE(a, b) DETFUSE_PASTE_(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define DETFUSE_ASSIGN_(result, target, ...) \
  auto result = (__VA_ARGS__);               \
  if (!result.ok()) return result.status();  \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, ...) \
  DETFUSE_ASSIGN_(DETFUSE_PASTE(result_, __LINE__), target, __VA_ARGS__)
