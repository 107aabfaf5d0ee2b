#include <algorithm>
#include <fstream>
#include <set>

#include "absl/strings/str_format.h"
#include "codegen/cpu/backend.h"
#include "ops/interpreter.h"
#include "ops/roi_align.h"
#include "runtime/execution.h"
#include "runtime/random.h"
#include "runtime/stopwatch.h"
#include "tools/job.h"
#include "tools/json.h"

namespace detfuse {
namespace {

constexpr int kRunsInSample = 10;  // On a GPU, where one run may be shorter than an event resolves.

struct Timing {
  std::vector<double> samples, cold_samples;  // Sorted.
  double compile_ms = 0;
  std::string measures;
};

// The Kx4 and Kx5 inputs that the boxes of `roi` are views of.
Nodes BoxInputs(const Node& roi) {
  Nodes pending, inputs;
  for (const BoxList& list : BoxListsOf(roi)) pending.push_back(roi.operands[list.operand]);
  for (size_t i = 0; i < pending.size(); ++i) {
    const Node& node = *pending[i];
    const Dim width = node.type.rank() == 2 ? node.type.shape[1] : 0;
    if (node.is(OpKind::kInput) && (width == 4 || width == 5)) inputs.push_back(&node);
    if (!node.is(OpKind::kView)) continue;
    for (const Node* operand : node.operands) {
      if (std::ranges::count(pending, operand) == 0) pending.push_back(operand);
    }
  }
  return inputs;
}

// RoIAlign's time depends on its boxes, so they spread over the first image, up to a quarter of
// its sides.
Status FillBoxes(const Node& roi, const Bindings& bindings, const std::string& name,
                 const Tensor& boxes) {
  const Ints map = Evaluate(roi.data().type.shape, bindings);
  const float scale = LevelsOf(roi)[0].settings.scale, image[2] = {map[3] / scale, map[2] / scale};
  ASSIGN_OR_RETURN(const Tensor wide, Tensor::Allocate(DType::kF32, boxes.shape));
  FillRandom(wide, 1, 0, 1);
  for (int64_t i = 0, width = boxes.shape[1]; i < wide.size(); ++i) {
    float* side = wide.as<float>() + i;
    const int64_t corner = i % width - (width - 4);
    *side = corner < 0   ? 0
            : corner < 2 ? *side * 0.75f * image[corner]
                         : side[-2] + *side * 0.25f * image[corner - 2];
  }
  CopyElements(wide, boxes);
  Note("input ", Quoted(name), " is random boxes in ", image[0], "x", image[1]);
  return {};
}

// Inputs that were not given are random, with sizes from the ports or from the others. The
// graph tells which are boxes.
StatusOr<std::vector<Tensor>> CompleteInputs(const std::vector<Port>& ports, const Graph& model,
                                             NamedTensors given) {
  Bindings bindings;
  for (const auto& [name, type] : ports) {
    if (!given.contains(name) || given[name].rank() != type.rank()) continue;
    for (int axis = 0; axis < type.rank(); ++axis) {
      if (const auto symbol = type.shape[axis].symbol())
        bindings[*symbol] = given[name].shape[axis];
    }
  }
  std::set<std::string> random;
  for (const auto& [name, type] : ports) {
    if (given.contains(name)) continue;
    const auto unknown = [&](const Dim& dim) {
      return dim.symbol() && !bindings.contains(*dim.symbol());
    };
    if (std::ranges::any_of(type.shape, unknown)) {
      return Invalid("input ", Quoted(name), " is ", type,
                     "; fix its size with --shape or --input");
    }
    ASSIGN_OR_RETURN(given[name],
                     Tensor::Allocate(type.dtype, Evaluate(type.shape, bindings), type.layout));
    FillRandom(given[name], given.size(), IsFloat(type.dtype) ? -1 : 0, 1);
    random.insert(name);
  }
  ASSIGN_OR_RETURN(std::vector<Tensor> inputs, OrderInputs(ports, given));
  ASSIGN_OR_RETURN(bindings, BindShapes(ports, inputs));
  for (const Node& node : model.nodes) {
    for (const Node* boxes : node.is("roi_align") ? BoxInputs(node) : Nodes()) {
      if (random.erase(boxes->name) > 0)
        RETURN_IF_ERROR(FillBoxes(node, bindings, boxes->name, given[boxes->name]));
    }
  }
  for (const std::string& name : random) Note("input ", Quoted(name), " is random");
  return inputs;
}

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

Status TimePlan(Timing& timing, const Flags& flags, const Device& device, Plan plan,
                std::vector<Tensor> inputs) {
  ASSIGN_OR_RETURN(inputs, ToPlanInputs(plan, inputs));
  ASSIGN_OR_RETURN(std::vector<Tensor> outputs, AllocateOutputs(plan, inputs));
  if (device.kind == "cpu") {
    const Stopwatch linking;
    ASSIGN_OR_RETURN(const auto linked, cpu::Link(std::move(plan)));
    timing.compile_ms += linking.Milliseconds();
    CpuExecution execution(linked, {flags.options.threads});
    timing.measures = Cat("wall time of ", cpu::HostCpu(flags.isa).isa, " kernels on ",
                          execution.threads(), execution.threads() == 1 ? " thread" : " threads");
    const auto run = [&] { return execution.Run(inputs, outputs); };
    RETURN_IF_ERROR(run());  // Allocates the workspace.
    return TimeOnHost(timing, run);
  }
  ASSIGN_OR_RETURN(const auto loaded, LoadOn(device, flags, std::move(plan)));
  const Gpu& gpu = loaded->gpu();
  ASSIGN_OR_RETURN(const std::vector<Tensor> staged, Stage(gpu, inputs, nullptr));
  for (Tensor& output : outputs) {
    ASSIGN_OR_RETURN(output, gpu.AllocateLike(output));
  }
  Execution execution(loaded, {});
  const auto run = [&] { return execution.Run(staged, outputs); };
  if (device.kind == "cuda") return TimeWithEvents(timing, gpu, run);
  return TimeOnHost(timing, [&] {
    RETURN_IF_ERROR(run());
    return gpu.Synchronize(nullptr);
  });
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
    RETURN_IF_ERROR(TimeOnHost(
        timing, [&] { return Interpret(model, inputs, flags.options.threads).status(); }));
    return device;
  }
  ASSIGN_OR_RETURN(const CompileOptions options, TunedOptionsFor(flags, device, model, inputs));
  ASSIGN_OR_RETURN(Compiled compiled, CompileFor(std::move(model), options));
  timing.compile_ms = compiled.milliseconds;
  RETURN_IF_ERROR(TimePlan(timing, flags, device, std::move(compiled.plan), inputs));
  return device;
}

}  // namespace

Status BenchCommand(const Flags& flags) {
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
    PrintJson({{"device", device.kind},
               {"gpu_time", on_gpu},
               {"measures", measures},
               {"median_ms", median},
               {"cold_l2_ms", on_gpu ? Json(cold) : Json()},
               {"min_ms", timing.samples[0]},
               {"samples", timing.samples.size()},
               {"compile_ms", timing.compile_ms},
               {"peak_bytes", PeakResidentBytes()}});
  } else {
    std::cout << absl::StrFormat("%.4g ms, the median of %d samples: %s\n%.4g ms to compile\n",
                                 median, timing.samples.size(), measures, timing.compile_ms);
    if (on_gpu) std::cout << absl::StrFormat("%.4g ms with a cold L2\n", cold);
  }
  return {};
}

}  // namespace detfuse
