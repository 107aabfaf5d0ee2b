#include <algorithm>
#include <fstream>

#include "absl/strings/str_format.h"
#include "base/stopwatch.h"
#include "codegen/cpu/backend.h"
#include "ops/interpreter.h"
#include "runtime/cpu/executable.h"
#include "runtime/cuda/execution.h"
#include "tools/inputs.h"
#include "tools/job.h"
#include "tools/json.h"
#include "tools/profile.h"

namespace detfuse {
namespace {

constexpr int kRunsInSample = 10;  // On a GPU, where one run may be shorter than an event resolves.

struct Timing {
  std::vector<double> samples, cold_samples;  // Sorted.
  double compile_ms = 0;
  std::string measures;
  Profile profile;
};

// Takes samples for about a second.
template <class Sample>
Status Collect(std::vector<double>& samples, const Sample& sample) {
  const Stopwatch total;
  while (samples.empty() || (samples.size() < 200 && total.Milliseconds() < 1000)) {
    ASSIGN_OR_RETURN(samples.emplace_back(), sample());
  }
  std::ranges::sort(samples);
  return {};
}

template <class Run>
Status TimeOnHost(Timing& timing, const Run& run) {
  return Collect(timing.samples, [&]() -> StatusOr<double> {
    const Stopwatch stopwatch;
    RETURN_IF_ERROR(run());
    return stopwatch.Milliseconds();
  });
}

// Back to back, and then each run after a fill that leaves none of its data in L2.
template <class Run>
Status TimeWithEvents(Timing& timing, const Gpu& gpu, const Run& run) {
  const Gpu::Scope scope(gpu);
  RETURN_IF_ERROR(run());  // Allocates the workspace and builds the graph.
  RETURN_IF_ERROR(Collect(timing.samples, [&]() -> StatusOr<double> {
    const auto runs = [&] {
      for (int i = 0; i < kRunsInSample; ++i) RETURN_IF_ERROR(run());
      return Status();
    };
    ASSIGN_OR_RETURN(const double milliseconds, gpu.Time(nullptr, runs));
    return milliseconds / kRunsInSample;
  }));
  const int64_t words = std::max(gpu.info().l2_bytes, 1);  // Four times the cache.
  ASSIGN_OR_RETURN(const DeviceMemory other, gpu.Allocate(4 * words));
  return Collect(timing.cold_samples, [&]() -> StatusOr<double> {
    RETURN_IF_ERROR(gpu.driver().Check(
        gpu.driver().cuMemsetD32Async(AddressOf(other.get()), 0, words, nullptr), "emptying L2"));
    return gpu.Time(nullptr, run);
  });
}

// Runs the whole plan each time, so that a kernel finds the caches as the ones before leave them.
template <class Run>
Status CollectProfile(Timing& timing, const Run& run) {
  RETURN_IF_ERROR(run());
  timing.profile.Clear();
  Timing unwanted;
  return TimeOnHost(unwanted, run);
}

Status TimePlan(Timing& timing, const Flags& flags, const Device& device, Plan plan,
                const std::vector<Tensor>& inputs) {
  ASSIGN_OR_RETURN(Call call, MakeCall(flags, plan, inputs));
  if (device.kind == "cpu") {
    const Stopwatch linking;
    ASSIGN_OR_RETURN(const auto linked, Link(std::move(plan), *cpu::FindLlvm()));
    timing.compile_ms += linking.Milliseconds();
    CpuExecution execution(linked, {flags.options.threads});
    timing.measures = Cat("wall time of ", cpu::HostCpu(flags.isa).isa, " kernels on ",
                          execution.threads(), execution.threads() == 1 ? " thread" : " threads");
    const auto run = [&] { return execution.Run(call.inputs, call.outputs); };
    RETURN_IF_ERROR(run());  // Allocates the workspace.
    RETURN_IF_ERROR(TimeOnHost(timing, run));
    if (!flags.profile) return {};
    CpuExecution stepper(linked, {flags.options.threads, false, {}, timing.profile.Hook(nullptr)});
    return CollectProfile(timing, [&] { return stepper.Run(call.inputs, call.outputs); });
  }
  ASSIGN_OR_RETURN(const auto loaded, LoadOn(device, flags, std::move(plan)));
  const Gpu& gpu = loaded->gpu();
  ASSIGN_OR_RETURN(const std::vector<Tensor> staged, Stage(gpu, call.inputs, nullptr));
  for (Tensor& output : call.outputs) {
    ASSIGN_OR_RETURN(output, gpu.AllocateLike(output));
  }
  Execution execution(loaded, {});
  const auto run = [&] { return execution.Run(staged, call.outputs); };
  RETURN_IF_ERROR(device.kind == "cuda" ? TimeWithEvents(timing, gpu, run)
                                        : TimeOnHost(timing, [&] {
                                            RETURN_IF_ERROR(run());
                                            return gpu.Synchronize(nullptr);
                                          }));
  if (!flags.profile) return {};
  Execution stepper(loaded, {.around_step = timing.profile.Hook(&gpu)});
  return CollectProfile(timing, [&] { return stepper.Run(staged, call.outputs); });
}

int64_t PeakResidentBytes() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word && word != "VmHWM:";) continue;
  status >> kibibytes;
  return kibibytes << 10;
}

StatusOr<Device> TimeArtifact(Timing& timing, const Flags& flags, const NamedTensors& given) {
  ASSIGN_OR_RETURN(const auto opened, OpenArtifact(flags));
  const auto& [device, plan] = opened;
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, CompleteInputs(plan.model_inputs, {}, given));
  if (plan.counts_invalid_boxes && given.size() < inputs.size())
    Note("an artifact does not tell which inputs are boxes; give real ones for a meaningful time");
  RETURN_IF_ERROR(TimePlan(timing, flags, device, plan, inputs));
  return device;
}

StatusOr<Device> TimeModel(Timing& timing, const Flags& flags, const NamedTensors& given) {
  ASSIGN_OR_RETURN(Graph model, Load(flags, given));
  ASSIGN_OR_RETURN(const std::vector<Tensor> inputs,
                   CompleteInputs(model.InputPorts(), model, given));
  ASSIGN_OR_RETURN(Device device, ChooseDevice(flags));
  if (device.kind == "ref") {
    if (flags.profile) Note("ref has no kernels to profile");
    RETURN_IF_ERROR(TimeOnHost(
        timing, [&] { return Interpret(model, inputs, flags.options.threads).status(); }));
    return device;
  }
  ASSIGN_OR_RETURN(CompileOptions options, TunedOptionsFor(flags, device, model, inputs));
  if (flags.profile) options.observe = KeepLast(timing.profile.fused);
  ASSIGN_OR_RETURN(Compiled compiled, CompileFor(std::move(model), options));
  timing.compile_ms = compiled.milliseconds;
  RETURN_IF_ERROR(TimePlan(timing, flags, device, std::move(compiled.plan), inputs));
  return device;
}

}  // namespace

Status BenchCommand(const Flags& flags) {
  const Sources::Scope sources;
  ASSIGN_OR_RETURN(const NamedTensors given, ReadInputs(flags));
  Timing timing;
  ASSIGN_OR_RETURN(const Device device,
                   (IsArtifact(flags) ? TimeArtifact : TimeModel)(timing, flags, given));

  const double median = timing.samples[timing.samples.size() / 2];
  const bool on_gpu = device.kind == "cuda" && !device.gpu.simulated();
  const std::string measures =
      device.kind == "cpu" ? timing.measures
      : on_gpu             ? Cat("CUDA events on ", device.gpu.name)
               : Cat("host time of the ", device.kind == "ref" ? "interpreter" : "simulator",
                     ", which says nothing about GPU speed");
  const double cold = on_gpu ? timing.cold_samples[timing.cold_samples.size() / 2] : 0;
  if (flags.json) {
    Json json = {{"device", device.kind},
                 {"gpu_time", on_gpu},
                 {"measures", measures},
                 {"median_ms", median},
                 {"cold_l2_ms", on_gpu ? Json(cold) : Json()},
                 {"min_ms", timing.samples[0]},
                 {"samples", timing.samples.size()},
                 {"compile_ms", timing.compile_ms},
                 {"peak_bytes", PeakResidentBytes()}};
    if (flags.profile) json["kernels"] = timing.profile.ToJson();
    PrintJson(json);
  } else {
    std::cout << absl::StrFormat("%.4g ms, the median of %d samples: %s\n%.4g ms to compile\n",
                                 median, timing.samples.size(), measures, timing.compile_ms);
    if (on_gpu) std::cout << absl::StrFormat("%.4g ms with a cold L2\n", cold);
    if (flags.profile) std::cout << timing.profile.ToTable();
  }
  return {};
}

}  // namespace detfuse
