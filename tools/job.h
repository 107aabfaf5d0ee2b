// What the verbs share: the files that the flags name, and a call on their tensors.
#pragma once

#include "base/sources.h"
#include "compiler/flags.h"
#include "compiler/model.h"
#include "compiler/tune.h"
#include "ops/interpreter.h"
#include "tools/commands.h"

namespace detfuse {

/// The options for a run on these inputs, after `--tune` has tried the model's candidates with
/// them.
StatusOr<CompileOptions> TunedOptionsFor(const Flags& flags, const Device& device,
                                         const Graph& model, const std::vector<Tensor>& inputs);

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

/// The device that the flags name, and the artifact's plan for it.
StatusOr<std::pair<Device, Plan>> OpenArtifact(const Flags& flags);

/// Runs a plan once, on inputs that suit the model.
StatusOr<Results> RunPlan(const Device& device, const Flags& flags, Plan plan,
                          std::vector<Tensor> inputs, StepHook around_step = nullptr);

/// A step hook's `bindings`, with each count as the device has it now.
StatusOr<Bindings> WithTrueCounts(const Execution& execution, const std::vector<Count>& counts,
                                  Bindings bindings);

/// The operands from which each selection of a model chooses.
using Selected = NodeMap<std::vector<Tensor>>;

/// A model and one call of it, with the device and the options that the flags come to.
struct Job {
  const Flags& flags;
  const Graph& model;
  std::vector<Tensor> inputs;
  Device device;
  CompileOptions options;
  Selected selected = {};  // If the device has broken near-ties. Otherwise they are ref's own.
};

/// `flags`, with `--strides` for each input that a row-major file would lay out differently.
Flags WithStridesOf(const std::vector<Port>& ports, const std::vector<Tensor>& inputs, Flags flags);

/// The flags that say how a call is made.
std::vector<std::string> CallFlags(const Flags& flags);

/// The inputs that were not given are random, with sizes from the ports or from the others, and a
/// note says so. The graph tells which are boxes.
StatusOr<std::vector<Tensor>> CompleteInputs(const std::vector<Port>& ports, const Graph& model,
                                             NamedTensors given);

/// For `--candidate-log`. It appends a line for all that it hears. An empty path gives no observer.
StatusOr<TuneObserver> OpenCandidateLog(const Path& path, const GpuExecutable& executable);

}  // namespace detfuse
