// The `.dfa` file: one model's plans for several GPUs and CPUs. `docs/ahead-of-time.md` gives the
// format.
#pragma once

#include "base/file.h"
#include "runtime/plan.h"

namespace detfuse {

inline constexpr uint32_t kArtifactVersion = 4;

/// The same plans give the same bytes. Sources and compiler logs are left out.
std::string EncodeArtifact(const std::vector<Plan>& plans);

/// The error says whether the bytes are cut short, altered, of a later version, or no artifact.
/// If `lasting`, the bytes outlive the plans, and those for CPUs read their weights in place.
StatusOr<std::vector<Plan>> DecodeArtifact(std::string_view bytes, bool lasting = false);

/// The weights of plans for CPUs stay mapped from the file, so processes share them.
StatusOr<std::vector<Plan>> ReadArtifact(const Path& path);

}  // namespace detfuse
