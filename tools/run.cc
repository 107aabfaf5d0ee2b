#include "absl/strings/str_format.h"
#include "frontend/npy.h"
#include "tools/debug/check.h"
#include "tools/debug/ties.h"

namespace detfuse {
namespace {

Status Check(Job job, const Results& results) {
  const Graph& model = job.model;
  ASSIGN_OR_RETURN(Results expected, Interpret(model, job.inputs, job.options.threads));
  ASSIGN_OR_RETURN(const std::string ties, SettleTies(job, results, expected));
  std::cout << ties;
  const double tolerance = SettledTolerance(model, job.options.precision);
  ASSIGN_OR_RETURN(const std::string wrong, DescribeWrong(model, results, expected, tolerance));
  if (!wrong.empty())
    return InternalError("check failed: ", wrong, Diagnose(job, results, expected));
  ASSIGN_OR_RETURN(const std::vector<Difference> worst, CompareOutputs(results, expected));
  for (size_t i = 0; i < worst.size(); ++i) {
    std::cout << Cat("check passed: output ", Quoted(model.outputs[i].name), " is off ref by ",
                     absl::StrFormat("%.2g", worst[i].error), " of its largest value; ", tolerance,
                     " is allowed\n");
  }
  return {};
}

std::vector<Path> ResultPaths(const Flags& flags, const std::vector<Port>& ports) {
  return ListOf(ports, [&](const Port& it) { return flags.output / TensorFileName(it.name); });
}

Status WriteResults(const Flags& flags, const std::vector<Port>& ports, const Results& results) {
  if (results.invalid_boxes > 0) {
    Note("warning: ", results.invalid_boxes,
         " boxes were not finite or had a batch index out of range, and pooled to 0");
  }
  const std::vector<Path> paths = ResultPaths(flags, ports);
  Files files;
  for (size_t i = 0; i < results.outputs.size(); ++i) {
    ASSIGN_OR_RETURN(const Tensor output, Convert(results.outputs[i], ports[i].type.dtype));
    ASSIGN_OR_RETURN(std::string bytes, EncodeNpy(output));
    files.emplace_back(paths[i], std::move(bytes));
  }
  return WriteFiles(files);
}

Status RunArtifact(const Flags& flags) {
  if (flags.check)
    return InvalidArgumentError("--check needs the model, which an artifact does not hold");
  ASSIGN_OR_RETURN(const auto opened, OpenArtifact(flags));
  const auto& [device, plan] = opened;
  ASSIGN_OR_RETURN(const NamedTensors named, ReadInputs(flags));
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, OrderInputs(plan.model_inputs, named));
  ASSIGN_OR_RETURN(const Results results, RunPlan(device, flags, plan, inputs));
  return WriteResults(flags, plan.model_outputs, results);
}

}  // namespace

Status RunCommand(const Flags& flags) {
  if (IsArtifact(flags.model)) return RunArtifact(flags);
  ASSIGN_OR_RETURN(const NamedTensors named, ReadInputs(flags));
  ASSIGN_OR_RETURN(Graph model, Load(flags, named));
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, OrderInputs(model.InputPorts(), named));
  RETURN_IF_ERROR(BindShapes(model.InputPorts(), inputs).status());
  ASSIGN_OR_RETURN(const Device device, ChooseDevice(flags));
  const std::vector<Port> ports = model.OutputPorts();
  RETURN_IF_ERROR(CheckWritable(ResultPaths(flags, ports)));  // Before anything is dumped or tuned.
  if (device.kind == DeviceKind::kRef) {
    if (flags.options.precision != Precision::kFp32)
      Note("ref computes in the model's own types, whatever --precision says");
    if (!flags.options.dump_dir.empty())
      Note("ref runs no pass and no kernel, so there is nothing to dump");
    if (flags.check) Note("--check compares with ref, which is the device");
    ASSIGN_OR_RETURN(const Results results, Interpret(model, inputs, flags.options.threads));
    return WriteResults(flags, ports, results);
  }
  ASSIGN_OR_RETURN(const CompileOptions options, TunedOptionsFor(flags, device, model, inputs));
  ASSIGN_OR_RETURN(
      Compiled compiled,
      CompileFor(flags, flags.check ? model.Clone() : std::exchange(model, {}), options));
  ASSIGN_OR_RETURN(const Results results, RunPlan(device, flags, std::move(compiled.plan), inputs));
  if (flags.check) RETURN_IF_ERROR(Check({flags, model, inputs, device, options}, results));
  return WriteResults(flags, ports, results);
}

}  // namespace detfuse
