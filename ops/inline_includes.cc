#include <set>

#include "ops/embedded.h"

namespace detfuse {
namespace {

void Append(std::string_view source, const DeviceFiles& files, std::set<std::string_view>& seen,
            std::string& text) {
  constexpr std::string_view kInclude = "#include \"";
  while (!source.empty()) {
    const std::string_view line = source.substr(0, source.find('\n'));
    source.remove_prefix(std::min(line.size() + 1, source.size()));
    if (line.starts_with(kInclude)) {
      const std::string_view path = line.substr(kInclude.size(), line.rfind('"') - kInclude.size());
      if (seen.insert(path).second) Append(files.at(std::string(path)), files, seen, text);
    } else if (line != "#pragma once") {
      text.append(line).push_back('\n');
    }
  }
}

}  // namespace

std::string InlineIncludes(std::string_view source, const DeviceFiles& files) {
  std::set<std::string_view> seen;
  std::string text;
  Append(source, files, seen, text);
  return text;
}

}  // namespace detfuse
