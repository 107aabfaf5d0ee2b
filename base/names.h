// Names: tables that give one to each enumerator, patterns, and suggestions.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/lists.h"
#include "base/status.h"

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

/// `; the nearest are "a", "b"`, or nothing if there are no names. `*` in `wanted` is any text.
std::string NearNames(std::string_view wanted, std::vector<std::string> names);

/// Whether `name` is `pattern`, or matches it as a file's name would in a shell.
bool Matches(const std::string& pattern, const std::string& name);
/// Each pattern must match some node's name. `purpose` is a verb, for the message.
Status CheckPatterns(const std::vector<std::string>& patterns,
                     const std::vector<std::string>& names, std::string_view purpose);

}  // namespace detfuse
