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
/// If `lasting`, the bytes outlive the plans, which then read their weights in place.
StatusOr<std::vector<Plan>> DecodeArtifact(std::string_view bytes, bool lasting = false);

/// The weights stay mapped from the file, so processes share them, and unused ones take no memory.
StatusOr<std::vector<Plan>> ReadArtifact(const Path& path);

/// Frees the plans for GPUs from their file, for a host that may upload their weights much later.
Status CopyGpuWeights(std::vector<Plan>& plans);

}  // namespace detfuse
