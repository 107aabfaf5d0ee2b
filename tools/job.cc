#include "tools/job.h"

#include "frontend/npy.h"
#include "runtime/artifact.h"

namespace detfuse {
namespace {

// Gives the tuned choices, which it has also saved.
StatusOr<TunedChoices> TuneOn(const Device& device, const Flags& flags, const Graph& model,
                              CompileOptions options, std::vector<Tensor> inputs) {
  options.all_candidates = true;
  options.dumps = false;
  ASSIGN_OR_RETURN(Compiled compiled, CompileFor(flags, model.Clone(), options));
  ASSIGN_OR_RETURN(const Call call, MakeCall(flags, compiled.plan, std::move(inputs)));
  ASSIGN_OR_RETURN(const auto loaded, LoadOn(flags, device, std::move(compiled.plan)));
  const auto& executable = static_cast<const GpuExecutable&>(*loaded);
  ASSIGN_OR_RETURN(const TuneObserver log, OpenCandidateLog(flags.candidate_log, executable));
  ASSIGN_OR_RETURN(TuneReport report, Tune(executable, call.inputs, call.outputs, log));
  for (const std::string& step : report.skipped) Note("not tuning ", step);
  if (device.simulated()) {
    if (!report.failures.empty())
      return InternalError("a candidate is wrong: ", Join(report.failures, "; "));
    Note("checked ", report.checked, " candidates; the simulator records no timing");
    return TunedChoices();
  }
  for (const std::string& failure : report.failures) Note("warning: ", failure);
  // The tuned choices of a smaller field must not replace those of the whole one.
  const bool restricted = options.portable || !options.disable.empty() || !options.exclude.empty();
  const Path path = restricted ? Path() : flags.TuningPath();
  if (!path.empty()) RETURN_IF_ERROR(SaveTuning(path, *device.gpu, report.tuned));
  Note("timed ", report.checked - std::ssize(report.failures), " candidates for ",
       report.tuned.size(), " shapes",
       path.empty() ? ", for this command alone" : ", kept in " + path.string());
  return std::move(report.tuned);
}

}  // namespace

StatusOr<CompileOptions> TunedOptionsFor(const Flags& flags, const Device& device,
                                         const Graph& model, const std::vector<Tensor>& inputs) {
  ASSIGN_OR_RETURN(CompileOptions options, OptionsFor(flags, device));
  Replay& replay = options.replay;
  const std::vector<Port> ports = model.InputPorts();
  replay.call_flags = CallFlags(WithStridesOf(ports, inputs, flags));
  replay.device = ToString(device.kind);
  replay.check = flags.check;
  for (size_t i = 0; i < ports.size(); ++i) replay.inputs[ports[i].name] = inputs[i];
  if (flags.tune && options.cpu) Note("the CPU has no candidates to tune");
  if (!flags.tune || options.cpu) return options;
  ASSIGN_OR_RETURN(TunedChoices tuned, TuneOn(device, flags, model, options, inputs));
  tuned.merge(options.tuned);
  options.tuned = std::move(tuned);
  return options;
}

LoadOptions LoadOptionsOf(const Flags& flags, const NamedTensors& inputs) {
  LoadOptions options = flags.load;
  for (const auto& [name, tensor] : inputs)
    options.samples[name] = {tensor.dtype, ToShape(tensor.shape)};
  return options;
}

StatusOr<Graph> Load(const Flags& flags, const NamedTensors& inputs) {
  ASSIGN_OR_RETURN(Graph model, LoadModel(flags.model, LoadOptionsOf(flags, inputs)));
  RETURN_IF_ERROR(CheckNames(model, flags.options));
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

StatusOr<std::pair<Device, Plan>> OpenArtifact(const Flags& flags) {
  ASSIGN_OR_RETURN(const std::vector<Plan> plans, ReadArtifact(flags.model));
  if (flags.device == DeviceKind::kRef)
    return InvalidArgumentError("--device ref needs the model, which an artifact does not hold");
  if (flags.device == DeviceKind::kCpu ||
      (flags.device == DeviceKind::kAuto && PrefersCpu(plans, flags.remark))) {
    ASSIGN_OR_RETURN(const Plan* plan,
                     Annotate(ChooseCpuPlan(plans, flags.isa), flags.model.string()));
    return std::pair(Device{DeviceKind::kCpu, {.cpu = FindCpu(plan->isa)}}, *plan);
  }
  const std::string where = Cat(flags.model.string(), ", which is for ", ArchNames(plans));
  Request request = flags;
  if (request.device == DeviceKind::kAuto) request.device = DeviceKind::kCuda;
  const StatusOr<Device> found = ChooseDevice(request);
  if (!found.ok() && request.device == DeviceKind::kCuda)
    return UnavailableError(where, ": ", found.status().message(), "; --device sim needs no GPU");
  ASSIGN_OR_RETURN(const Device device, found);
  ASSIGN_OR_RETURN(const Plan* plan, Annotate(ChoosePlan(plans, device.gpu->arch,
                                                         Describe(device.driver, *device.gpu)),
                                              flags.model.string()));
  return std::pair(device, *plan);
}

StatusOr<Results> RunPlan(const Device& device, const Flags& flags, Plan plan,
                          std::vector<Tensor> inputs, StepHook around_step) {
  ASSIGN_OR_RETURN(const Call call, MakeCall(flags, plan, std::move(inputs)));
  ASSIGN_OR_RETURN(const auto executable, LoadOn(flags, device, std::move(plan)));
  const auto execution =
      executable->Start({flags.separate_buffers, std::move(around_step), flags.options.threads});
  RETURN_IF_ERROR(execution->RunOnHost(call.inputs, call.outputs));
  ASSIGN_OR_RETURN(const int64_t invalid_boxes, execution->InvalidBoxes());
  ASSIGN_OR_RETURN(const std::vector<Ints> shapes, execution->ResultShapes());
  return Results{Trim(call.outputs, shapes), invalid_boxes};
}

StatusOr<Bindings> WithTrueCounts(const Execution& execution, const std::vector<Count>& counts,
                                  Bindings bindings) {
  for (const Count& count : counts) {
    const Region word{DType::kI64, Dim::Symbol(symbols::AddressOf(count.symbol))};
    ASSIGN_OR_RETURN(const Tensor value, execution.Download(Evaluate(word, bindings)));
    bindings[count.symbol] = *value.as<int64_t>();
  }
  return bindings;
}

Flags WithStridesOf(const std::vector<Port>& ports, const std::vector<Tensor>& inputs,
                    Flags flags) {
  for (size_t i = 0; i < ports.size() && !flags.options.native_edges; ++i) {
    const Ints dense = StridesOf(inputs[i].shape);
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
