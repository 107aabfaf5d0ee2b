#include "codegen/cpu/backend.h"

#include <dlfcn.h>

#include "base/file.h"

namespace detfuse::cpu {

constexpr char kLibrary[] = "libdetfuse_llvm.so";

StatusOr<const Llvm*> FindLlvm() {
  const std::string chosen = Environment("DETFUSE_LLVM");
  const Path path = chosen.empty() ? FindCompanion(kLibrary) : Path(chosen);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open = library ? dlsym(library, "detfuse_llvm_3") : nullptr;
  if (open) return reinterpret_cast<decltype(&detfuse_llvm_3)>(open)();
  return UnavailableError("the CPU back end needs LLVM: ", dlerror(),
                          ". Install llvm-19-dev and build detfuse again");
}

Cpu HostCpu([[maybe_unused]] std::string_view cap) {
#ifdef __x86_64__
  if (cap == kIsaNames[0] || !__builtin_cpu_supports("x86-64-v3"))
    return {kIsaNames[0], 4, 16, "x86-64"};
  if (cap == kIsaNames[1] || cap == kAvx2Vnni || !__builtin_cpu_supports("x86-64-v4")) {
    if (cap == kIsaNames[1] || !__builtin_cpu_supports("avxvnni"))
      return {kIsaNames[1], 8, 16, "x86-64-v3"};
    return {kAvx2Vnni, 8, 16, "x86-64-v3", "+avxvnni"};
  }
  if (cap == kAvx512NoVnni) return {kAvx512NoVnni, 16, 32, "x86-64-v4"};
  return {kIsaNames[2], 16, 32, "x86-64-v4",
          __builtin_cpu_supports("avx512vnni") ? "+avx512vnni" : ""};
#else
  return {kIsaNames[0], 4, 32, "generic"};
#endif
}

// The library is large, and kernels from the cache need only its version. That of the one that was
// built with this program is known.
static StatusOr<std::string> LlvmVersion() {
#ifdef DETFUSE_LLVM_VERSION
  if (Environment("DETFUSE_LLVM").empty() && access(FindCompanion(kLibrary).c_str(), R_OK) == 0)
    return DETFUSE_LLVM_VERSION;
#endif
  ASSIGN_OR_RETURN(const Llvm* llvm, FindLlvm());
  return llvm->version;
}

StatusOr<Toolchain> MakeToolchain(const Cpu& cpu, bool with_assembly) {
  ASSIGN_OR_RETURN(const std::string version, LlvmVersion());
  const std::string processor(cpu.processor);
  const auto compile = [=](Module& module, const Cancelled& cancelled) -> Status {
    ASSIGN_OR_RETURN(const Llvm* llvm, FindLlvm());
    const std::string fault = llvm->compile(module.source, processor, module.binary,
                                            with_assembly ? &module.assembly : nullptr, cancelled);
    return fault.empty() ? OkStatus() : InternalError("LLVM failed on ", module.name, ": ", fault);
  };
  return Toolchain{
      .identity = Cat("LLVM ", version, " ", processor, with_assembly ? " with assembly" : ""),
      .compile = compile};
}

}  // namespace detfuse::cpu
