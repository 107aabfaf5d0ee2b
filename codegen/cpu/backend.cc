#include "codegen/cpu/backend.h"

#include <dlfcn.h>

#include "base/file.h"

namespace detfuse::cpu {

constexpr char kLibrary[] = "libdetfuse_llvm.so";

StatusOr<const Llvm*> FindLlvm() {
#ifndef DETFUSE_LLVM_VERSION
  if (Environment("DETFUSE_LLVM").empty()) {
    return UnavailableError("compiling for the CPU needs LLVM, and this detfuse was built without ",
                            "it; install llvm-19-dev and build detfuse again");
  }
#endif
  ASSIGN_OR_RETURN(void* library, Annotate(OpenCompanion(kLibrary, "DETFUSE_LLVM"),
                                           "compiling for the CPU needs LLVM"));
  if (void* open = dlsym(library, "detfuse_llvm_4"))
    return reinterpret_cast<decltype(&detfuse_llvm_4)>(open)();
  return UnavailableError(kLibrary, " is from another version of detfuse: ", dlerror());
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
  const std::string triple = Cat(cpu.machine, "-unknown-linux-gnu"), processor(cpu.processor);
  const auto compile = [=](Module& module, const Cancelled& cancelled) -> Status {
    ASSIGN_OR_RETURN(const Llvm* llvm, FindLlvm());
    const std::string fault = llvm->compile(module.source, triple, processor, module.binary,
                                            with_assembly ? &module.assembly : nullptr, cancelled);
    return fault.empty() ? OkStatus() : InternalError("LLVM failed on ", module.name, ": ", fault);
  };
  return Toolchain{.identity = Cat("LLVM ", version, " ", triple, " ", processor),
                   .compile = compile,
                   .with_assembly = with_assembly};
}

}  // namespace detfuse::cpu
