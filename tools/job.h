// What the verbs share: the device that the flags name, the input files, and compiling for them.
#pragma once

#include <iostream>

#include "base/sources.h"
#include "compiler/flags.h"
#include "ops/interpreter.h"
#include "runtime/bind.h"
#include "runtime/cuda/executable.h"
#include "tools/commands.h"

namespace detfuse {

/// A remark on standard error.
template <class... Parts>
void Note(const Parts&... parts) {
  std::cerr << Cat("detfuse: ", parts..., "\n");
}

struct Device {
  std::string kind;  // `cuda`, `sim`, `cpu` or `ref`.
  Driver driver;     // These two are set for the first two.
  GpuInfo gpu;
};

/// `auto` takes a GPU if there is one, else the CPU or, without LLVM, `ref`. It then says so.
StatusOr<Device> ChooseDevice(const Flags& flags);

/// The flags' options and the tuning file's tuned choices, for a device.
StatusOr<CompileOptions> OptionsFor(const Flags& flags, const Device& device);
/// The same for a run on these inputs, after `--tune` has tried the model's candidates with them.
StatusOr<CompileOptions> TunedOptionsFor(const Flags& flags, const Device& device,
                                         const Graph& model, const std::vector<Tensor>& inputs);

/// Checks of unproven kernels are recorded in the cache folder, and their warnings are noted.
StatusOr<std::shared_ptr<const LoadedPlan>> LoadOn(const Device& device, const Flags& flags,
                                                   Plan plan);

/// For verbs that run nothing: the options for each `--arch`, else for the device, else for sm_80.
StatusOr<std::vector<CompileOptions>> ChooseTargets(const Flags& flags);

/// Also notes the compiler's remarks.
StatusOr<Compiled> CompileFor(Graph model, const CompileOptions& options);

/// What the flags ask of the model's file. `inputs` tell the types that the file does not.
LoadOptions LoadOptionsOf(const Flags& flags, const NamedTensors& inputs = {});
/// Also checks `--exclude` and `--disable`, which a verb that runs no pass would overlook.
StatusOr<Graph> Load(const Flags& flags, const NamedTensors& inputs = {});

StatusOr<NamedTensors> ReadInputs(const Flags& flags);

/// A call's tensors.
struct Call {
  std::vector<Tensor> inputs, outputs;
};

/// `inputs`, which suit the model, as the plan takes them, and room for the outputs. Under
/// `--native-edges` the host converts the maps. Then `--strides` moves them.
StatusOr<Call> MakeCall(const Flags& flags, const Plan& plan, std::vector<Tensor> inputs);

inline bool IsArtifact(const Flags& flags) { return HasExtension(flags.model, ".dfa"); }
StatusOr<std::vector<Plan>> ReadArtifact(const Flags& flags);
/// The GPU that the flags name, and the artifact's plan for it.
StatusOr<std::pair<Device, Plan>> OpenArtifact(const Flags& flags);

/// What a run may be asked to tell.
struct Probe {
  /// The GPU is null on the CPU.
  std::function<StepHook(const Gpu*)> hook = [](const Gpu*) { return nullptr; };
  std::vector<Choice> choices = {};
};

/// Runs a plan once, on inputs that suit the model.
StatusOr<Results> RunPlan(const Device& device, const Flags& flags, Plan plan,
                          std::vector<Tensor> inputs, Probe* probe = nullptr);

/// `flags`, with `--strides` for each input that a row-major file would lay out differently.
Flags WithStridesOf(const std::vector<Port>& ports, const std::vector<Tensor>& inputs, Flags flags);

/// The flags that say how a call is made.
std::vector<std::string> CallFlags(const Flags& flags);

}  // namespace detfuse
