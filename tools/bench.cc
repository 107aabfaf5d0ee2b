#include <algorithm>
#include <fstream>

#include "absl/strings/str_format.h"
#include "base/stopwatch.h"
#include "ops/interpreter.h"
#include "tools/job.h"
#include "tools/json.h"
#include "tools/profile.h"

namespace detfuse {
namespace {

struct Timing {
  DeviceKind device = DeviceKind::kRef;
  std::string measures = "host time of the interpreter, which says nothing about GPU speed";
  std::vector<double> samples, cold_samples;  // Only a real GPU has cold ones.
  double compile_ms = 0;
  Profile profile;
};

// Takes samples for about a second.
template <class Sample>
Status Collect(std::vector<double>& samples, const Sample& sample) {
  const Stopwatch total;
  while (samples.empty() || (samples.size() < 200 && total.Milliseconds() < 1000)) {
    ASSIGN_OR_RETURN(samples.emplace_back(), sample());
  }
  return {};
}

Status TimePlan(Timing& timing, const Flags& flags, const Device& device, Plan plan,
                const std::vector<Tensor>& inputs) {
  ASSIGN_OR_RETURN(const Call call, MakeCall(flags, plan, inputs));
  const Stopwatch loading;
  ASSIGN_OR_RETURN(const auto executable, LoadOn(flags, device, std::move(plan)));
  const bool on_cpu = device.kind == DeviceKind::kCpu;
  if (on_cpu) timing.compile_ms += loading.Milliseconds();  // Linking is the compiler's work.
  std::unique_ptr<Execution> execution = executable->Start({.threads = flags.options.threads});
  const std::string runner = execution->Describe();
  timing.device = device.kind;
  timing.measures = on_cpu ? Cat("wall time of ", device.arch, " kernels on ", runner)
                    : device.real_gpu()
                        ? Cat("CUDA events on ", runner)
                        : "host time of the simulator, which says nothing about GPU speed";
  ASSIGN_OR_RETURN(const std::vector<Tensor> from, execution->Upload(call.inputs));
  ASSIGN_OR_RETURN(const std::vector<Tensor> to, execution->Upload(call.outputs));
  const Work run = [&] { return execution->Run(from, to); };
  if (!device.simulated()) RETURN_IF_ERROR(run());  // Allocates the workspace and builds the graph.
  RETURN_IF_ERROR(Collect(timing.samples, [&] { return execution->Time(run, false); }));
  RETURN_IF_ERROR(execution->ResultShapes().status());  // The time of a failure means nothing.
  if (device.real_gpu())
    RETURN_IF_ERROR(Collect(timing.cold_samples, [&] { return execution->Time(run, true); }));
  if (!flags.profile) return {};

  // Runs the whole plan each time, so that a kernel finds the caches as the ones before leave them.
  execution = executable->Start(
      {false, timing.profile.Hook(executable->plan().counts), flags.options.threads});
  RETURN_IF_ERROR(run());
  timing.profile.Clear();
  std::vector<double> unwanted;
  return Collect(unwanted, [&] { return TimeOnHost(run); });
}

int64_t PeakResidentBytes() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word && word != "VmHWM:";) continue;
  status >> kibibytes;
  return kibibytes << 10;
}

Status TimeArtifact(Timing& timing, const Flags& flags, const NamedTensors& given) {
  ASSIGN_OR_RETURN(const auto opened, OpenArtifact(flags));
  const auto& [device, plan] = opened;
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, CompleteInputs(plan.model_inputs, {}, given));
  if (plan.counts_invalid_boxes && given.size() < inputs.size())
    Note("an artifact does not tell which inputs are boxes; give real ones for a meaningful time");
  return TimePlan(timing, flags, device, plan, inputs);
}

Status TimeModel(Timing& timing, const Flags& flags, const NamedTensors& given) {
  ASSIGN_OR_RETURN(Graph model, Load(flags, given));
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs,
                   CompleteInputs(model.InputPorts(), model, given));
  ASSIGN_OR_RETURN(const Device device, ChooseDevice(flags));
  if (device.kind == DeviceKind::kRef) {
    if (flags.profile) Note("ref has no kernels to profile");
    const Work run = [&] { return Interpret(model, inputs, flags.options.threads).status(); };
    return Collect(timing.samples, [&] { return TimeOnHost(run); });
  }
  ASSIGN_OR_RETURN(CompileOptions options, TunedOptionsFor(flags, device, model, inputs));
  if (flags.profile) options.observe = KeepLast(timing.profile.fused);
  ASSIGN_OR_RETURN(Compiled compiled, CompileFor(flags, std::move(model), options));
  timing.compile_ms = compiled.milliseconds;
  return TimePlan(timing, flags, device, std::move(compiled.plan), inputs);
}

}  // namespace

Status BenchCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(const NamedTensors given, ReadInputs(flags));
  Timing timing;
  RETURN_IF_ERROR((IsArtifact(flags.model) ? TimeArtifact : TimeModel)(timing, flags, given));

  const double median = Median(timing.samples);
  const bool on_gpu = !timing.cold_samples.empty();
  const double cold = on_gpu ? Median(timing.cold_samples) : 0;
  if (flags.json) {
    Json json = {{"device", ToString(timing.device)},
                 {"gpu_time", on_gpu},
                 {"measures", timing.measures},
                 {"median_ms", median},
                 {"cold_l2_ms", on_gpu ? Json(cold) : Json()},
                 {"min_ms", std::ranges::min(timing.samples)},
                 {"samples", timing.samples.size()},
                 {"compile_ms", timing.compile_ms},
                 {"peak_bytes", PeakResidentBytes()}};
    if (flags.profile) json["kernels"] = timing.profile.ToJson();
    PrintJson(json);
  } else {
    std::cout << absl::StrFormat("%.4g ms, the median of %d samples: %s\n%.4g ms to %s\n", median,
                                 timing.samples.size(), timing.measures, timing.compile_ms,
                                 IsArtifact(flags.model) ? "load" : "compile");
    if (on_gpu) std::cout << absl::StrFormat("%.4g ms with a cold L2\n", cold);
    if (flags.profile) std::cout << timing.profile.ToTable();
  }
  return {};
}

}  // namespace detfuse
