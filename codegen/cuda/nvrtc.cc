#include "codegen/cuda/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <sstream>

#include "absl/cleanup/cleanup.h"
#include "base/file.h"
#include "base/lists.h"
#include "runtime/cuda/driver.h"

namespace detfuse {

// A function that the library lacks counts as a failed call.
template <class... Arguments>
int Nvrtc::Call(const char* function, Arguments... arguments) const {
  const auto address = reinterpret_cast<int (*)(Arguments...)>(dlsym(handle_, function));
  return address == nullptr ? -1 : address(arguments...);
}

StatusOr<Nvrtc> Nvrtc::Open(const std::string& library) {
  Nvrtc nvrtc;
  nvrtc.handle_ = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (nvrtc.handle_ == nullptr) return UnavailableError(dlerror());
  int major = 0, minor = 0, count = 0;
  Dl_info info;
  if (nvrtc.Call("nvrtcVersion", &major, &minor) != 0 || major < 12 ||
      nvrtc.Call("nvrtcGetNumSupportedArchs", &count) != 0 ||
      dladdr(dlsym(nvrtc.handle_, "nvrtcVersion"), &info) == 0) {
    return UnavailableError(library, " is not NVRTC 12 or later");
  }
  nvrtc.path_ = info.dli_fname;
  nvrtc.version_ = major * 1000 + minor * 10;
  nvrtc.archs_.resize(count);
  nvrtc.Call("nvrtcGetSupportedArchs", nvrtc.archs_.data());
  // The library in NVIDIA's wheel does not look for its builtins beside itself.
  const Path builtins =
      Path(nvrtc.path_).replace_filename(Cat("libnvrtc-builtins.so.", major, ".", minor));
  dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  return nvrtc;
}

std::vector<std::string> Nvrtc::Candidates() {
  if (const std::string chosen = Environment("DETFUSE_NVRTC"); !chosen.empty()) {
    return chosen == "none" ? std::vector<std::string>() : std::vector{chosen};
  }
  std::vector<std::string> folders = {""};
  if (const std::string home = Environment("CUDA_HOME"); !home.empty())
    folders.push_back(home + "/lib64/");
  folders.emplace_back("/usr/local/cuda/lib64/");
  // NVIDIA's wheels, from site-packages/detfuse/bin or lib.
  for (const char* wheel : {"cu13", "cuda_nvrtc"})
    folders.push_back(FindCompanion(Cat("../../nvidia/", wheel, "/lib/")));
  std::vector<std::string> libraries;
  for (const std::string& folder : folders) {
    for (const int major : {13, 12}) libraries.push_back(Cat(folder, "libnvrtc.so.", major));
  }
#ifdef DETFUSE_BUILD_NVRTC
  libraries.emplace_back(DETFUSE_BUILD_NVRTC);
#endif
  return libraries;
}

StatusOr<Nvrtc> Nvrtc::Find(int arch, int driver_version) {
  const std::vector<std::string> candidates = Candidates();
  std::string found = candidates.empty() ? "DETFUSE_NVRTC is none" : "none was found";
  for (const std::string& library : candidates) {
    StatusOr<Nvrtc> nvrtc = Open(library);
    if (!nvrtc.ok()) {
      if (candidates.size() == 1) found = Cat(nvrtc.status().message());
      continue;
    }
    found = Cat("NVRTC ", CudaVersionText(nvrtc->version_), " at ", nvrtc->path_);
    if (!Contains(nvrtc->archs_, arch)) {
      found += Cat(" targets only sm_", Join(nvrtc->archs_, ", sm_"));
    } else if (driver_version != 0 && driver_version / 1000 < nvrtc->version_ / 1000) {
      found += " is too new for the driver";
    } else {
      return nvrtc;
    }
  }
  const bool needs_12 = arch < 75 || driver_version / 1000 == 12;
  return UnavailableError(
      "no NVRTC for sm_", arch,
      driver_version == 0 ? "" : Cat(" and a driver for CUDA ", CudaVersionText(driver_version)),
      ": ", found, ". Install ", needs_12 ? "a CUDA 12" : "the newest CUDA",
      " toolkit, or `pip install nvidia-cuda-nvrtc", needs_12 ? "-cu12" : "",
      "` and set DETFUSE_NVRTC to its libnvrtc");
}

int Nvrtc::NearestTarget(int arch, int driver_version) {
  int nearest = 0;
  for (const std::string& library : Candidates()) {
    const StatusOr<Nvrtc> nvrtc = Open(library);
    if (!nvrtc.ok() || driver_version / 1000 < nvrtc->version_ / 1000) continue;
    for (const int known : nvrtc->archs_) nearest = std::max(nearest, known <= arch ? known : 0);
    if (nearest == arch) break;
  }
  return nearest == 0 ? arch : nearest;
}

std::vector<std::string> Nvrtc::Options(int arch, bool specific) const {
  std::vector<std::string> options = {Cat("--gpu-architecture=sm_", arch, specific ? "a" : ""),
                                      "--std=c++17", "--device-as-default-execution-space",
                                      "--ptxas-options=-v", "--modify-stack-limit=false"};
  if (version_ >= 12040) options.emplace_back("--minimal");  // No textures, and sooner.
  // With its own cache, NVRTC opens the driver, and leaves the registers out of the log on a hit.
  if (version_ >= 12090) options.emplace_back("--no-cache");
  return options;
}

Status Nvrtc::Compile(Module& module, int arch, bool specific, Cancelled cancelled) const {
  void* program = nullptr;
  int result =
      Call("nvrtcCreateProgram", &program, module.source.c_str(), "kernel.cu", 0, nullptr, nullptr);
  if (result != 0) return UnavailableError("NVRTC cannot create a program: error ", result);
  const absl::Cleanup destroy = [&] { Call("nvrtcDestroyProgram", &program); };
  const auto ask = [](void* function, void*) -> int {
    return (*static_cast<Cancelled*>(function))();
  };
  if (cancelled) Call("nvrtcSetFlowCallback", program, +ask, static_cast<void*>(&cancelled));
  const std::vector<std::string> options = Options(arch, specific);
  const std::vector<const char*> words = ListOf(options, &std::string::c_str);
  result = Call("nvrtcCompileProgram", program, static_cast<int>(words.size()), words.data());

  const auto get = [&](const std::string& what, bool text) {
    size_t size = 0;
    Call(Cat("nvrtcGet", what, "Size").c_str(), program, &size);
    std::string bytes(size, '\0');
    if (size > 0) Call(Cat("nvrtcGet", what).c_str(), program, bytes.data());
    if (size > 0 && text) bytes.pop_back();
    return bytes;
  };
  module.log = get("ProgramLog", true);
  if (result != 0) {
    return InternalError("NVRTC ", CudaVersionText(version_), " failed on ", module.name,
                         " for sm_", arch, " with error ", result, ":\n", module.log);
  }
  module.assembly = get("PTX", true);
  module.binary = get("CUBIN", false);
  return {};
}

Toolchain CudaToolchain(int arch, bool hopper, int driver_version) {
  Toolchain toolchain{arch};
  const StatusOr<Nvrtc> nvrtc = Nvrtc::Find(arch, driver_version);
  toolchain.compiler = nvrtc.status();
  if (!nvrtc.ok()) return toolchain;
  toolchain.compiler_version = nvrtc->version();
  toolchain.identity = Cat(nvrtc->version(), " ", Join(nvrtc->Options(arch, hopper), " "));
  toolchain.compile = [=](Module& module, const Cancelled& cancelled) {
    return nvrtc->Compile(module, arch, hopper, cancelled);
  };
  return toolchain;
}

Resources ReadResources(const std::string& log) {
  Resources most;
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    const auto read = [&](const char* from, const char* format, int& largest) {
      int value = 0;
      const size_t at = line.find(from);
      if (at != std::string::npos && std::sscanf(&line[at], format, &value) == 1)
        largest = std::max(largest, value);
    };
    read("Used ", "Used %d registers", most.registers);
    read("stack frame, ", "stack frame, %d bytes spill stores", most.spill_bytes);
  }
  return most;
}

}  // namespace detfuse
