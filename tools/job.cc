#include "tools/job.h"

#include <malloc.h>

#include "codegen/cpu/backend.h"
#include "compiler/model.h"
#include "compiler/tune.h"
#include "frontend/npy.h"
#include "runtime/artifact.h"
#include "runtime/cpu/executable.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/execution.h"
#include "tools/candidate_log.h"

namespace detfuse {
namespace {

StatusOr<Device> OpenDevice(const std::string& kind, const std::vector<Arch>& archs) {
  if (kind == "ref") return Device{kind};
  if (kind == "cpu") {
    RETURN_IF_ERROR(cpu::FindLlvm().status());
    return Device{kind};
  }
  Device device{kind};
  ASSIGN_OR_RETURN(device.driver, kind == "sim" ? OpenSimulator() : OpenCudaDriver());
  ASSIGN_OR_RETURN(
      device.gpu,
      FindGpu(device.driver, archs.empty() ? std::nullopt : std::optional(archs[0].number)));
  return device;
}

StatusOr<CompileOptions> OptionsFor(const Flags& flags, Arch arch, const GpuInfo* gpu) {
  if (!flags.tuning.empty() && !flags.tune) RETURN_IF_ERROR(ReadFile(flags.tuning).status());
  return Targeting(flags.options, arch, gpu, flags.tuning);
}

// Gives the tuned choices, which it has also saved.
StatusOr<TunedChoices> TuneOn(const Device& device, const Flags& flags, const Graph& model,
                              CompileOptions options, std::vector<Tensor> inputs) {
  options.all_candidates = true;
  options.dumps = false;
  ASSIGN_OR_RETURN(Compiled compiled, CompileFor(model.Clone(), options));
  ASSIGN_OR_RETURN(const Call call, MakeCall(flags, compiled.plan, std::move(inputs)));
  ASSIGN_OR_RETURN(const auto loaded, LoadOn(device, flags, std::move(compiled.plan)));
  ASSIGN_OR_RETURN(const TuneObserver log, OpenCandidateLog(flags.candidate_log, *loaded));
  ASSIGN_OR_RETURN(TuneReport report, Tune(*loaded, call.inputs, call.outputs, log));
  for (const std::string& step : report.skipped) Note("not tuning ", step);
  if (device.gpu.simulated()) {
    if (!report.failures.empty())
      return absl::InternalError(Cat("a candidate is wrong: ", Join(report.failures, "; ")));
    Note("checked ", report.checked, " candidates; the simulator records no timing");
    return TunedChoices();
  }
  for (const std::string& failure : report.failures) Note("warning: ", failure);
  // The tuned choices of a smaller field must not replace those of the whole one.
  const bool restricted = options.portable || !options.disable.empty() || !options.exclude.empty();
  const Path path = restricted ? Path() : TuningPath(flags.tuning, options);
  if (!path.empty()) RETURN_IF_ERROR(SaveTuning(path, device.gpu, report.tuned));
  Note("timed ", report.checked - std::ssize(report.failures), " candidates for ",
       report.tuned.size(), " shapes",
       path.empty() ? ", for this command alone" : ", kept in " + path.string());
  return std::move(report.tuned);
}

}  // namespace

StatusOr<Device> ChooseDevice(const Flags& flags) {
  if (flags.device != "auto") return OpenDevice(flags.device, flags.archs);
  const StatusOr<Device> gpu = OpenDevice("cuda", {});
  if (gpu.ok()) return OpenDevice("cuda", flags.archs);
  const std::string kind = cpu::FindLlvm().ok() ? "cpu" : "ref";
  Note("using --device ", kind, ", since no GPU was found (", gpu.status().message(),
       "); --device sim runs the CUDA kernels without one");
  return Device{kind};
}

StatusOr<CompileOptions> OptionsFor(const Flags& flags, const Device& device) {
  CompileOptions options = flags.options;
  if (device.kind == "cpu") {
    options.cpu = cpu::HostCpu(flags.isa);
    if (std::exchange(options.precision, Precision::kFp32) != Precision::kFp32)
      Note("the CPU computes in fp32, whatever --precision says");
  } else if (device.kind != "ref") {
    const Arch arch = flags.archs.empty() ? Arch{device.gpu.arch, false} : flags.archs[0];
    ASSIGN_OR_RETURN(options, OptionsFor(flags, arch, &device.gpu));
    options.driver_version = device.driver.version;
  }
  return options;
}

StatusOr<std::vector<CompileOptions>> ChooseTargets(const Flags& flags) {
  std::vector<CompileOptions> targets;
  if (flags.archs.empty() || flags.device == "cpu") {
    ASSIGN_OR_RETURN(const Device device, ChooseDevice(flags));
    ASSIGN_OR_RETURN(targets.emplace_back(), OptionsFor(flags, device));
    return targets;
  }
  for (const Arch arch : flags.archs) {
    ASSIGN_OR_RETURN(targets.emplace_back(), OptionsFor(flags, arch, nullptr));
  }
  return targets;
}

StatusOr<CompileOptions> TunedOptionsFor(const Flags& flags, const Device& device,
                                         const Graph& model, const std::vector<Tensor>& inputs) {
  ASSIGN_OR_RETURN(CompileOptions options, OptionsFor(flags, device));
  Replay& replay = options.replay;
  const std::vector<Port> ports = model.InputPorts();
  replay.call_flags = CallFlags(WithStridesOf(ports, inputs, flags));
  replay.device = device.kind;
  replay.check = flags.check;
  for (size_t i = 0; i < ports.size(); ++i) replay.inputs[ports[i].name] = inputs[i];
  if (flags.tune && options.cpu) Note("the CPU has no candidates to tune");
  if (!flags.tune || options.cpu) return options;
  ASSIGN_OR_RETURN(TunedChoices tuned, TuneOn(device, flags, model, options, inputs));
  tuned.merge(options.tuned);
  options.tuned = std::move(tuned);
  return options;
}

StatusOr<std::shared_ptr<const LoadedPlan>> LoadOn(const Device& device, const Flags& flags,
                                                   Plan plan) {
  ASSIGN_OR_RETURN(const auto gpu, Gpu::Open(device.driver, device.gpu));
  return LoadedPlan::Load(
      gpu, std::move(plan),
      {flags.options.cache_dir, [](const std::string& text) { Note("warning: ", text); }});
}

StatusOr<Compiled> CompileFor(Graph model, const CompileOptions& options) {
  ASSIGN_OR_RETURN(Compiled compiled, Compile(std::move(model), options));
  malloc_trim(0);  // What the compilers used would otherwise stay resident through the run.
  for (const std::string& remark : compiled.remarks) Note(remark);
  return compiled;
}

LoadOptions LoadOptionsOf(const Flags& flags, const NamedTensors& inputs) {
  LoadOptions options = flags.load;
  for (const auto& [name, tensor] : inputs)
    options.samples[name] = {tensor.dtype, ToShape(tensor.shape)};
  return options;
}

StatusOr<Graph> Load(const Flags& flags, const NamedTensors& inputs) {
  ASSIGN_OR_RETURN(Graph model, LoadModel(flags.model, LoadOptionsOf(flags, inputs)));
  RETURN_IF_ERROR(Choices::Resolve(model, flags.options).status());
  RETURN_IF_ERROR(CheckPlacements(flags.strides, model.InputPorts(), model.OutputPorts()));
  return model;
}

StatusOr<NamedTensors> ReadInputs(const Flags& flags) {
  NamedTensors tensors;
  for (const auto& [name, path] : flags.inputs) {
    const std::string where = Cat("input ", Quoted(name));
    ASSIGN_OR_RETURN(const std::string bytes, Annotate(ReadFile(path), where));
    ASSIGN_OR_RETURN(tensors[name], Annotate(DecodeNpy(bytes), Cat(where, ": ", path.string())));
  }
  return tensors;
}

StatusOr<Call> MakeCall(const Flags& flags, const Plan& plan, std::vector<Tensor> inputs) {
  RETURN_IF_ERROR(BindShapes(plan.model_inputs, inputs).status());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Type& type = plan.inputs[i].type;
    if (type == plan.model_inputs[i].type) continue;
    ASSIGN_OR_RETURN(inputs[i], Convert(inputs[i], type.dtype, type.layout));
  }
  ASSIGN_OR_RETURN(std::vector<Tensor> outputs, AllocateOutputs(plan, inputs));
  RETURN_IF_ERROR(CheckPlacements(flags.strides, plan.inputs, plan.outputs));
  const bool fenced = flags.separate_buffers;
  RETURN_IF_ERROR(Place(inputs, plan.inputs, flags.strides, fenced, true));
  RETURN_IF_ERROR(Place(outputs, plan.outputs, flags.strides, fenced, false));
  return Call{std::move(inputs), std::move(outputs)};
}

StatusOr<std::vector<Plan>> ReadArtifact(const Flags& flags) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(flags.model));
  return Annotate(DecodeArtifact(bytes), flags.model.string());
}

StatusOr<std::pair<Device, Plan>> OpenArtifact(const Flags& flags) {
  ASSIGN_OR_RETURN(const std::vector<Plan> plans, ReadArtifact(flags));
  const std::string hint = "an artifact holds kernels for GPUs; --device sim runs them without one";
  if (flags.device == "cpu" || flags.device == "ref") return Invalid(hint);
  ASSIGN_OR_RETURN(const Device device,
                   Annotate(OpenDevice(flags.device == "sim" ? "sim" : "cuda", flags.archs), hint));
  ASSIGN_OR_RETURN(const auto gpu, Gpu::Open(device.driver, device.gpu));
  ASSIGN_OR_RETURN(const Plan* plan, Annotate(ChoosePlan(plans, device.gpu.arch, gpu->Describe()),
                                              flags.model.string()));
  return std::pair(device, *plan);
}

StatusOr<Results> RunPlan(const Device& device, const Flags& flags, Plan plan,
                          std::vector<Tensor> inputs, Probe* probe) {
  ASSIGN_OR_RETURN(const Call call, MakeCall(flags, plan, std::move(inputs)));
  Probe none;
  Probe& told = probe ? *probe : none;
  if (device.kind == "cpu") {
    ASSIGN_OR_RETURN(const auto linked, Link(std::move(plan), *cpu::FindLlvm()));
    CpuExecution execution(linked,
                           {flags.options.threads, flags.separate_buffers, {}, told.hook(nullptr)});
    RETURN_IF_ERROR(execution.Run(call.inputs, call.outputs));
    told.choices = execution.choices();
    return Results{call.outputs, execution.invalid_boxes()};
  }
  ASSIGN_OR_RETURN(const auto loaded, LoadOn(device, flags, std::move(plan)));
  Execution execution(loaded, {.separate_buffers = flags.separate_buffers,
                               .around_step = told.hook(&loaded->gpu())});
  RETURN_IF_ERROR(execution.RunOnHost(call.inputs, call.outputs));
  told.choices = execution.choices();
  ASSIGN_OR_RETURN(const int64_t invalid_boxes, execution.InvalidBoxes());
  return Results{call.outputs, invalid_boxes};
}

Flags WithStridesOf(const std::vector<Port>& ports, const std::vector<Tensor>& inputs,
                    Flags flags) {
  for (size_t i = 0; i < ports.size() && !flags.options.native_edges; ++i) {
    const Ints dense = Evaluate(DenseStrides(ToShape(inputs[i].shape), Layout::kRowMajor), {});
    if (inputs[i].strides != dense)
      flags.strides.try_emplace(ports[i].name, Placement{inputs[i].strides});
  }
  return flags;
}

std::vector<std::string> CallFlags(const Flags& flags) {
  std::vector<std::string> words;
  if (flags.options.threads != 0) words.push_back(Cat("--threads=", flags.options.threads));
  if (flags.separate_buffers) words.emplace_back("--separate-buffers");
  for (const auto& [name, placement] : flags.strides)
    words.push_back(Cat("--strides=", name, "=", placement));
  return words;
}

}  // namespace detfuse
