// What `libdetfuse_llvm.so` offers. It is the only code that links LLVM, and is opened at run time.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace detfuse::cpu {

struct Llvm {
  const char* version;
  /// Optimises IR text for a triple and a processor, as LLVM names them. `assembly` may be null.
  /// Once `cancelled`, it skips every pass that it can, and its results are of no use. Returns why
  /// it failed, or nothing. It is safe on several threads at once.
  std::string (*compile)(std::string_view source, const std::string& triple,
                         const std::string& processor, std::string& object, std::string* assembly,
                         const std::function<bool()>& cancelled);
};

}  // namespace detfuse::cpu

extern "C" __attribute__((visibility("default"))) const detfuse::cpu::Llvm* detfuse_llvm_4();
