#include "base/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

namespace detfuse {
namespace {

constexpr int64_t kLine = 64, kLeastMapped = 128 << 10, kHugePage = 2 << 20;

StatusOr<HostMemory> Own(void* block, int64_t bytes, const auto& release) {
  if (block == nullptr || block == MAP_FAILED)
    return UnavailableError("out of host memory for ", bytes, " bytes");
  return HostMemory(static_cast<std::byte*>(block), release);
}

StatusOr<HostMemory> Map(int64_t bytes, int flags = 0) {
  flags |= MAP_PRIVATE | MAP_ANONYMOUS;
  return Own(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0), bytes,
             [bytes](std::byte* block) { munmap(block, bytes); });
}

HostMemory Align(const HostMemory& block, int64_t unit) {
  return {block, block.get() + (-reinterpret_cast<uintptr_t>(block.get()) & (unit - 1))};
}

}  // namespace

// One call for all the pages costs much less than a fault for each.
StatusOr<HostMemory> AllocatePages(int64_t bytes) { return Map(bytes, MAP_POPULATE); }

void AskForHugePages(void* memory, int64_t bytes) {
  const int64_t skipped = -reinterpret_cast<uintptr_t>(memory) & (kHugePage - 1);
  if (const int64_t pages = (bytes - skipped) / kHugePage; pages > 0)
    madvise(static_cast<char*>(memory) + skipped, pages * kHugePage, MADV_HUGEPAGE);
}

StatusOr<HostMemory> AllocateHost(int64_t bytes) {
  // A mapping goes back to the system when it is freed, which the heap's blocks may not.
  const bool large = bytes >= kHugePage;
  if (!large && bytes >= kLeastMapped) return AllocatePages(bytes);
  ASSIGN_OR_RETURN(HostMemory block, large ? Map(bytes + kHugePage)
                                           : Own(std::calloc(bytes + kLine, 1), bytes, std::free));
  block = Align(block, large ? kHugePage : kLine);
  AskForHugePages(block.get(), bytes);
  return block;
}

StatusOr<HostMemory> AllocateFenced(int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page;
  ASSIGN_OR_RETURN(const HostMemory block, Map(usable + page));
  std::memset(block.get(), 0xff, usable);
  mprotect(block.get() + usable, page, PROT_NONE);
  return HostMemory(block, block.get() + usable - bytes);
}

}  // namespace detfuse
