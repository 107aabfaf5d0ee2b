// The driver, which the command and the C interface share: it chooses devices, compiles for them
// and loads the plans.
#pragma once

#include "compiler/compile.h"
#include "runtime/cuda/executable.h"

namespace detfuse {

/// `kRef` is the interpreter, which takes a graph and has no plans.
enum class DeviceKind { kAuto, kCuda, kCpu, kSim, kRef };
inline constexpr Named<DeviceKind> kDeviceKinds[] = {{DeviceKind::kAuto, "auto"},
                                                     {DeviceKind::kCuda, "cuda"},
                                                     {DeviceKind::kCpu, "cpu"},
                                                     {DeviceKind::kSim, "sim"},
                                                     {DeviceKind::kRef, "ref"}};
inline std::string ToString(DeviceKind kind) { return Cat(NameIn(kDeviceKinds, kind)); }

/// A GPU's architecture or a CPU's instruction set. `sm_90` is portable, and `sm_90a` is not.
struct Arch {
  int number = 0;
  bool portable = false;
  const GpuModel* named = nullptr;  // If it was given by the name of a GPU.
  const Cpu* cpu = nullptr;

  bool operator==(const Arch&) const = default;
};

/// Takes `sm_NN`, or the name of a GPU or of an instruction set. Only sm_90a has features that
/// kernels use, so any other `a` or `f` gets the portable code.
StatusOr<Arch> ParseArch(const std::string& word);
/// A word that it reads as `arch`.
std::string ToString(const Arch& arch);

/// What a host asks for. The fields mean what the command's flags of these names do.
struct Request {
  DeviceKind device = DeviceKind::kAuto;
  std::vector<Arch> archs;
  const Cpu* isa = nullptr;  // The cap on this machine's.
  Path tuning;               // Empty for the one in the cache folder.
  bool tune = false;         // Then that file need not exist yet.
  CompileOptions options;
  std::function<void(const std::string&)> remark = [](const std::string&) {};
  bool from_command = false;  // Then `kAuto` may take `kRef`, and remarks name flags.

  /// Empty if there is none.
  Path TuningPath() const;
};

struct Device {
  DeviceKind kind;  // Never `kAuto`.
  Arch arch = {};
  // These two are set if that GPU is on this machine.
  Driver driver = {};
  std::optional<GpuInfo> gpu = {};

  bool simulated() const { return gpu && gpu->simulated(); }
  bool real_gpu() const { return gpu && !gpu->simulated(); }
};

/// `request.isa` for the command, and `$DETFUSE_ISA` for a library's host.
StatusOr<const Cpu*> CapOf(const Request& request);

/// The first device of this machine that suits. `kAuto` takes a GPU, or else says why not.
StatusOr<Device> ChooseDevice(const Request& request);

/// One for each of `archs`, which need not be here, or else for each architecture that is. `kCpu`
/// adds this machine's CPU if they name no other.
StatusOr<std::vector<Device>> DevicesToCompileFor(const Request& request);

/// The request's options for a device, with the tuning file's choices for its GPU. Without one, and
/// on the simulator, which can then check those kernels, any GPU of the architecture counts.
StatusOr<CompileOptions> OptionsFor(const Request& request, const Device& device);

/// Also passes on the compiler's remarks. The command, whose heap is its own, then gives back the
/// memory that the compilers used.
StatusOr<Compiled> CompileFor(const Request& request, Graph model, const CompileOptions& options);

/// A GPU of this machine that cannot be served is left out, with a remark, unless all are.
StatusOr<std::vector<Compiled>> CompileForEach(const Request& request,
                                               const std::vector<Device>& devices,
                                               const Graph& model);
/// This one frees the model's weights as the last plan takes them.
StatusOr<std::vector<Compiled>> CompileForEach(const Request& request,
                                               const std::vector<Device>& devices, Graph&& model);

/// The verdicts of first-use validation go to the cache folder, and its warnings are remarks.
StatusOr<std::shared_ptr<const Executable>> LoadOn(const Request& request, const Device& device,
                                                   Plan plan);

}  // namespace detfuse
