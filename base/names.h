// Tables that give each enumerator a name.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/lists.h"

namespace detfuse {

template <class Enum>
struct Named {
  Enum value;
  std::string_view name;
};

/// The table must have `value`.
template <class Table, class Enum>
std::string_view NameIn(const Table& table, Enum value) {
  return std::ranges::find(table, value, &Named<Enum>::value)->name;
}

template <class Table>
auto FromName(const Table& table, std::string_view name) {
  for (const auto& row : table) {
    if (row.name == name) return std::optional(row.value);
  }
  return std::optional<decltype(table[0].value)>();
}

template <class Table>
std::vector<std::string> NamesIn(const Table& table) {
  return ListOf(table, [](const auto& row) { return std::string(row.name); });
}

}  // namespace detfuse
