// Plans as bytes: the payload of an artifact.
#pragma once

#include "runtime/plan.h"

namespace detfuse {

/// Appends to `file`. Weights are aligned within that whole string.
void EncodePlans(const std::vector<Plan>& plans, std::string& file);

/// Decodes `file` from `start` on, or gives nothing if it is malformed. With an `owner` of those
/// bytes, plans for CPUs keep it and read their weights in place.
std::optional<std::vector<Plan>> DecodePlans(std::string_view file, size_t start, uint64_t version,
                                             const std::shared_ptr<const void>& owner);

}  // namespace detfuse
