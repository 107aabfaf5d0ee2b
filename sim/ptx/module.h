// Loads a PTX module: places its variables in device memory and decodes all its kernels.
#pragma once

#include <memory>
#include <string_view>

#include "sim/machine/kernel.h"
#include "sim/machine/memory.h"

namespace sim {

class Module {
 public:
  /// `device_arch` is 86 for compute capability 8.6.
  Module(std::string_view ptx, int device_arch, GlobalMemory& memory);

  std::shared_ptr<const Kernel> FindKernel(const std::string& name) const;
  const Allocation& FindVariable(const std::string& name) const;
  bool Owns(uint64_t address) const;

 private:
  friend class ModuleParser;

  std::map<std::string, std::shared_ptr<const Kernel>> kernels_;
  std::map<std::string, std::shared_ptr<const Allocation>> variables_;  // Each frees its memory.
};

}  // namespace sim
