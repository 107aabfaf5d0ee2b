// One session's provider: it claims the parts of the model that compile.
#pragma once

#include <optional>

#include "ort/gpu_memory.h"

namespace detfuse::ort {

/// `gpu` is an ordinal. The memory and the logger must outlive the provider.
OrtEp* NewProvider(const OrtSessionOptions* session, std::optional<int> gpu, GpuMemory& memory,
                   const OrtLogger* logger);
void DeleteProvider(OrtEp* provider);

}  // namespace detfuse::ort
