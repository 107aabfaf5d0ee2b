#pragma once

#include <iostream>
#include <nlohmann/json.hpp>

namespace detfuse {

using Json = nlohmann::ordered_json;

/// A model's names need not be UTF-8; bytes that are not become U+FFFD.
inline void PrintJson(const Json& json) {
  std::cout << json.dump(2, ' ', false, Json::error_handler_t::replace) << "\n";
}

}  // namespace detfuse
