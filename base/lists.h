// Lists: what C++23 has for them, and the form in which C takes strings.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace detfuse {

/// The results of `function`, or of a pointer to a member, for each item in turn.
template <class Range, class Function>
auto ListOf(Range&& items, const Function& function) {
  std::vector<std::decay_t<decltype(std::invoke(function, *std::begin(items)))>> all;
  all.reserve(std::ranges::distance(items));
  for (auto&& item : items) all.push_back(std::invoke(function, item));
  return all;
}

template <class Range, class Value, class Projection = std::identity>
bool Contains(const Range& items, const Value& value, Projection projection = {}) {
  return std::ranges::find(items, value, projection) != std::ranges::end(items);
}

/// The strings, and then a null.
inline std::vector<const char*> Terminated(const std::vector<std::string>& strings) {
  std::vector<const char*> list = ListOf(strings, &std::string::c_str);
  list.push_back(nullptr);
  return list;
}

inline const char* OrNull(const std::optional<std::string>& text) {
  return text ? text->c_str() : nullptr;
}

}  // namespace detfuse
