// NVRTC, opened at run time.
#pragma once

#include <string>
#include <vector>

#include "codegen/build.h"

namespace detfuse {

class Nvrtc {
 public:
  /// Opens one library, which is never closed.
  static StatusOr<Nvrtc> Open(const std::string& library);

  /// Every NVRTC on the machine, the preferred first: `$DETFUSE_NVRTC` alone if that is set (to a
  /// path, or `none`), else the loader's, `$CUDA_HOME`'s and the one that built detfuse.
  static std::vector<std::string> Candidates();

  /// The first candidate that targets `arch` and, unless `driver_version` is 0, whose cubins that
  /// driver can load. The error says what was found and what to install.
  static StatusOr<Nvrtc> Find(int arch, int driver_version = 0);

  /// The newest architecture up to `arch` that such a candidate targets, or `arch` if there is
  /// none. The driver compiles PTX for it on a GPU that is newer than any NVRTC.
  static int NearestTarget(int arch, int driver_version);

  int version() const { return version_; }  // 13000 for 13.0.
  const std::string& path() const { return path_; }
  const std::vector<int>& archs() const { return archs_; }
  std::vector<std::string> Options(int arch, bool specific) const;

  /// Fills in the module's PTX, cubin and log from its source. Safe on several threads at once.
  /// If it is `specific`, the target is `sm_NNa`. A recent NVRTC fails early once `cancelled`.
  Status Compile(Module& module, int arch, bool specific = false,
                 Cancelled cancelled = nullptr) const;

 private:
  template <class... Arguments>
  int Call(const char* function, Arguments... arguments) const;

  void* handle_ = nullptr;
  std::string path_;
  int version_ = 0;
  std::vector<int> archs_;
};

/// `driver_version` is that of the driver that will load the plan, or 0 if it is not known.
Toolchain CudaToolchain(int arch, bool hopper, int driver_version);

struct Resources {
  int registers = 0;
  int spill_bytes = 0;
};

/// The most that any kernel in a compiler log uses.
Resources ReadResources(const std::string& log);

}  // namespace detfuse
