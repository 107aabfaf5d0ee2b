#include "frontend/options.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "base/near_names.h"

namespace detfuse {

StatusOr<std::vector<std::string>> FindTensors(const std::vector<std::string>& entries,
                                               const std::set<std::string>& known) {
  std::vector<std::string> found;
  for (const std::string& entry : entries) {
    const std::vector<std::string> listed = absl::StrSplit(entry, ',');
    for (const std::string& name : known.contains(entry) ? std::vector{entry} : listed) {
      if (name.empty() || !known.contains(name)) {
        return InvalidArgumentError("there is no tensor ", Quoted(name), " to cut at",
                                    NearNames(name, {known.begin(), known.end()}));
      }
      if (std::ranges::count(found, name) == 0) found.push_back(name);
    }
  }
  return found;
}

}  // namespace detfuse
