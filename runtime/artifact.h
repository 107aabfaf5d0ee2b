// The `.dfa` file: one model's plans for several GPUs. `docs/ahead-of-time.md` gives the format.
#pragma once

#include "runtime/plan.h"

namespace detfuse {

inline constexpr uint32_t kArtifactVersion = 1;

/// The same plans give the same bytes. Sources and compiler logs are left out.
std::string EncodeArtifact(const std::vector<Plan>& plans);

/// The error says whether the bytes are cut short, altered, of a later version, or no artifact.
StatusOr<std::vector<Plan>> DecodeArtifact(std::string_view bytes);

/// The newest plan whose cubins run on this architecture or, failing that, whose PTX does.
/// The error says what to build. `gpu` describes the GPU for it.
StatusOr<const Plan*> ChoosePlan(const std::vector<Plan>& plans, int arch, const std::string& gpu);

}  // namespace detfuse
