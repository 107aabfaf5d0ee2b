// Memory on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/status.h"

namespace detfuse {

using HostMemory = std::shared_ptr<std::byte>;

/// Zeroed, and aligned to a cache line. Large blocks ask for huge pages, and cost nothing until
/// they are touched.
StatusOr<HostMemory> AllocateHost(int64_t bytes);

/// Zeroed pages that hold nothing else, so that their protection may change.
StatusOr<HostMemory> AllocatePages(int64_t bytes);

/// For as many whole ones as lie in this memory. They are much quicker to touch for the first time.
void AskForHugePages(void* memory, int64_t bytes);

/// Filled with NaN, and followed by a page that faults, so that an overrun stops the process.
StatusOr<HostMemory> AllocateFenced(int64_t bytes);

}  // namespace detfuse
