// Suggestions for a name that matches nothing.
#pragma once

#include <string>
#include <vector>

namespace detfuse {

/// `; the nearest are "a", "b"`, or nothing if there are no names. `*` in `wanted` is any text.
std::string NearNames(std::string_view wanted, std::vector<std::string> names);

}  // namespace detfuse
