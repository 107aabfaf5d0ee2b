#include "ort/kernel.h"

#include <algorithm>
#include <functional>
#include <list>

#include "ort/model_writer.h"

namespace detfuse::ort {
namespace {

using Shapes = std::vector<std::vector<int64_t>>;

// Dense tensors, and the shapes and strides that they point to.
class Batch {
 public:
  explicit Batch(std::optional<int> gpu) : device_{gpu ? kDLCUDA : kDLCPU, gpu.value_or(0)} {}

  void Add(const void* data, DLDataType dtype, std::vector<int64_t> extents, bool channels_last) {
    std::vector<int64_t>& shape = lists_.emplace_back(std::move(extents));
    int64_t* strides = nullptr;
    if (channels_last && shape.size() == 4) {
      const int64_t row = shape[1] * shape[3];
      strides = lists_.emplace_back(Ints{row * shape[2], 1, row, shape[1]}).data();
    }
    tensors.push_back({const_cast<void*>(data), device_, static_cast<int>(shape.size()), dtype,
                       shape.data(), strides, 0});
  }

  Tensors tensors;

 private:
  DLDevice device_;
  std::list<std::vector<int64_t>> lists_;
};

size_t HashOf(Ort::ConstValue value) { return std::hash<std::string_view>()(BytesOf(value)); }

bool Overlap(std::string_view a, std::string_view b) {
  return std::less()(a.data(), b.data() + b.size()) && std::less()(b.data(), a.data() + a.size());
}

bool ScattersExtremes(Ort::ConstNode node) {
  Ort::ConstOpAttr attribute;
  std::string reduction;
  return node.GetOperatorType().starts_with("Scatter") &&
         node.GetAttributeByName("reduction", attribute).IsOK() && attribute &&
         attribute.GetValue(reduction).IsOK() && (reduction == "min" || reduction == "max");
}

// With those of their branches.
std::vector<Ort::ConstNode> WithInnerNodes(std::vector<Ort::ConstNode> nodes) {
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const auto& [name, branch] : nodes[i].GetSubgraphs())
      std::ranges::copy(Ort::ConstGraph(branch).GetNodes(), std::back_inserter(nodes));
  }
  return nodes;
}

}  // namespace

// An execution for one run at a time. On the CPU it has no threads, and borrows the session's.
struct Kernel::Runner {
  Runner(const Plan& plan, std::optional<int> gpu, int threads)
      : execution(plan, Options(gpu, threads)) {}

  ExecutionOptions Options(std::optional<int> gpu, int threads) {
    ExecutionOptions options;
    options.has_device = gpu.has_value();
    options.device = gpu.value_or(0);
    options.threads = threads;
    options.team = {RunOnSession, this};
    return options;
  }

  static void RunOnSession(void* runner, void (*work)(void*), void* job, int32_t threads) {
    std::pair call(work, job);
    const auto join = [](void* data, size_t) {
      const auto [function, argument] = *static_cast<decltype(call)*>(data);
      function(argument);
    };
    const OrtKernelContext* context = static_cast<Runner*>(runner)->context;
    if (!Ort::Status(Ort::GetApi().KernelContext_ParallelFor(context, join, threads, 0, &call))
             .IsOK())
      work(job);
  }

  // Working them out costs as much as a small kernel, and most runs repeat the sizes of the last.
  void Bind(const Plan& plan, const Plan& guard, const Tensors& inputs) {
    Shapes shapes =
        ListOf(inputs, [](const DLTensor& x) { return Ints(x.shape, x.shape + x.ndim); });
    if (shapes == input_shapes) return;
    input_shapes.reset();
    output_shapes.clear();
    fallback_reason.clear();
    try {
      for (size_t i = 0; i < plan.output_count(); ++i)
        output_shapes.push_back(plan.OutputShape(inputs, i));
      guard.WorkspaceSize(inputs);
    } catch (const Error& error) {
      if (error.code() != DETFUSE_INVALID) throw;
      fallback_reason = error.what();
    }
    input_shapes = std::move(shapes);
  }

  std::optional<Shapes> input_shapes;
  Shapes output_shapes;         // Too few if the plan refuses those.
  std::string fallback_reason;  // For those, if there is any.
  Execution execution;
  OrtKernelContext* context = nullptr;
};

Kernel::Kernel(std::string title, Plan plan, Plan guard, const std::vector<Ort::ConstNode>& nodes,
               std::string model, const Site& site)
    : OrtNodeComputeInfo{kApiVersion},
      title_(std::move(title)),
      plan_(std::move(plan)),
      guard_(std::move(guard)),
      site_(site),
      model_(std::move(model)) {
  // On the CPU, ONNX Runtime's keep or drop a NaN by where it lies, and know no infinity.
  static const std::set<std::string> kComparing = {"ArgMax",     "ArgMin",    "GlobalMaxPool",
                                                   "GridSample", "MaxPool",   "MaxRoiPool",
                                                   "PRelu",      "ReduceMax", "ReduceMin"},
                                     kSelecting = {"NonMaxSuppression", "TopK"};
  for (const Ort::ConstNode& node : WithInnerNodes(nodes)) {
    const std::string op = node.GetOperatorType();
    pools_boxes_ |= op == "RoiAlign" || op == "MaxRoiPool";
    selects_ |= kSelecting.contains(op);
    compares_ |= !site.gpu && (selects_ || kComparing.contains(op) || ScattersExtremes(node));
  }
  for (const Ort::ConstNode& node : nodes) {
    for (const Ort::ConstValueInfo& weight : node.GetInputs()) {
      if (!weight) continue;
      if (!weight.IsConstantInitializer() && (site.gpu || !IsReplaceableWeight(weight))) continue;
      Ort::ConstValue value;
      Ort::ThrowOnError(weight.GetInitializer(value));
      if (weight.IsConstantInitializer()) {
        constants_[weight.GetName()] = HashOf(value);
      } else {
        weights_[weight.GetName()] = {ShapeOf(value), std::string(BytesOf(value))};
      }
    }
  }
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return Catch([&] { static_cast<Kernel*>(self)->Run(Ort::KernelContext(context)); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  idle_.emplace(std::nullopt, Take(nullptr));
}

Kernel::~Kernel() = default;

void Kernel::Attach(Ort::ConstNode fused, const std::set<std::string>& channels_last) {
  const auto slots = [&](const std::vector<Ort::ConstValueInfo>& values) {
    std::map<std::string, Slot> found;
    for (size_t i = 0; i < values.size(); ++i)
      found[values[i].GetName()] = {i, channels_last.contains(values[i].GetName())};
    return found;
  };
  operands_ = slots(fused.GetInputs());
  const std::map<std::string, Slot> results = slots(fused.GetOutputs());
  for (size_t i = 0; const detfuse_port* port = plan_.input(i); ++i)
    inputs_.push_back(operands_.at(port->name));
  for (size_t i = 0; const detfuse_port* port = plan_.output(i); ++i) {
    outputs_.push_back(results.at(port->name));
    bounded_.push_back(
        std::ranges::any_of(AllAxes(port->rank), std::bind_front(&Plan::IsBounded, &plan_, i)));
  }
}

// Work that is queued on one stream may still use the execution, so a runner keeps to that stream.
std::unique_ptr<Kernel::Runner> Kernel::Take(void* stream) {
  {
    const std::lock_guard lock(mutex_);
    for (const std::optional<void*> key : {std::optional(stream), std::optional<void*>()}) {
      if (auto entry = idle_.extract(key)) return std::move(entry.mapped());
    }
  }
  return std::make_unique<Runner>(plan_, site_.gpu, site_.threads);
}

// A caller's buffer may be anywhere, so only its bytes tell.
std::string Kernel::ReplacedWeight(Call& call) {
  // Only a run shows what `AddInitializer` has put in a constant's place.
  std::call_once(constants_seen_, [&] {
    for (const auto& [name, hash] : constants_) {
      if (HashOf(call.Fetch(operands_.at(name))) != hash)
        replaced_ = Cat("the session's options replace ", Quoted(name));
    }
  });
  if (!replaced_.empty()) return replaced_;
  for (const auto& [name, weight] : weights_) {
    const Ort::ConstValue value = call.Input(operands_.at(name).index);
    if (ShapeOf(value) != weight.shape || BytesOf(value) != weight.bytes)
      return Cat("the run replaces ", Quoted(name));
  }
  return "";
}

std::string Kernel::ExtremeInput(const Call& call) const {
  for (size_t i = 0; compares_ && i < inputs_.size(); ++i) {
    if (HasExtremes(call.Input(inputs_[i].index)))
      return Cat(Quoted(plan_.input(i)->name), " has a value that is not finite, or nearly so");
  }
  return "";
}

// Every run is handed the constants, so no copy of them need be kept until one falls back.
Ort::Session* Kernel::FallbackSession(Call& call) {
  std::call_once(fallback_opened_, [&] {
    std::string model = model_;
    for (const auto& [name, hash] : constants_)
      AppendWeight(model, name, call.Fetch(operands_.at(name)));
    fallback_.emplace(model, site_.options);
  });
  return fallback_->session ? &fallback_->session : nullptr;
}

// Gives the reason for which the run must be left after all, or "".
std::string Kernel::RunPlan(Call& call, Runner& runner, Tensors& inputs) {
  if (runner.output_shapes.size() < outputs_.size()) return runner.fallback_reason;
  Batch outputs(site_.gpu);
  std::vector<std::string_view> written;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const std::vector<int64_t>& shape = runner.output_shapes[i];
    const DLDataType dtype = plan_.output(i)->dtype;
    const void* memory = nullptr;
    if (bounded_[i]) {
      try {
        memory = call.Reserve(shape, dtype.bits / 8);
      } catch (const std::exception& error) {
        return error.what();
      }
    } else {
      const Ort::ConstValue value(call.context.GetOutput(outputs_[i].index, shape));
      memory = written.emplace_back(BytesOf(value)).data();
    }
    outputs.Add(memory, dtype, shape, outputs_[i].channels_last);
  }
  // A caller may bind an output to an input's memory, as for a recurrent state.
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const std::string_view read = BytesOf(call.Input(inputs_[i].index));
    if (std::ranges::any_of(written, std::bind_front(Overlap, read)))
      inputs[i].data = const_cast<void*>(call.Detach(inputs_[i].index).GetTensorRawData());
  }
  runner.context = call.context.GetOrtKernelContext();
  runner.execution.SetStream(call.stream);
  Shapes shapes;
  std::string failure;
  bool invalid = false;
  try {
    runner.execution.Run(inputs, outputs.tensors);
    if (site_.gpu || Contains(bounded_, true)) shapes = runner.execution.ResultShapes();
    invalid = pools_boxes_ && runner.execution.InvalidBoxes() > 0;
  } catch (const Error& error) {  // A bound that is too large, or data that break a requirement.
    if (error.code() != DETFUSE_INVALID && error.code() != DETFUSE_UNAVAILABLE) throw;
    failure = error.what();
  }
  runner.execution.SetStream(nullptr);  // The session destroys its streams before its kernels.
  if (!failure.empty()) return failure;
  if (invalid && FallbackSession(call)) {
    // New releases refuse a box that names no image, and 1.24 would read past the end of the map.
    const auto has_wild_box = [&](Slot slot) {
      return (selects_ || ShapeOf(call.Input(slot.index)).size() != 4) &&
             HasExtremes(call.Fetch(slot));
    };
    if (std::ranges::none_of(inputs_, has_wild_box))
      throw std::runtime_error(Cat(title_, ": a box names no image, or is not finite"));
    return "a box is not finite";
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const DLTensor& room = outputs.tensors[i];
    if (bounded_[i])
      call.StoreCorner(outputs_[i], room.data, runner.output_shapes[i], shapes[i],
                       room.dtype.bits / 8);
  }
  return "";
}

void Kernel::RunFallback(Call& call, const std::string& reason) {
  if (!told_.test_and_set())
    site_.Log(ORT_LOGGING_LEVEL_INFO, Cat("left a run of ", title_, ": ", reason));
  Ort::Session& session = *FallbackSession(call);
  const std::vector<std::string> names = session.GetInputNames();
  std::vector<const char*> input_names, output_names;
  std::vector<const OrtValue*> inputs;
  for (const std::string& name : names) {
    if (!operands_.contains(name))
      throw std::runtime_error(Cat(reason, ", and only a branch reads ", Quoted(name)));
    input_names.push_back(name.c_str());
    inputs.push_back(call.Fetch(operands_.at(name)));
  }
  for (size_t i = 0; i < outputs_.size(); ++i) output_names.push_back(plan_.output(i)->name);
  std::vector<OrtValue*> made(outputs_.size());
  Ort::ThrowOnError(Ort::GetApi().Run(session, nullptr, input_names.data(), inputs.data(),
                                      inputs.size(), output_names.data(), made.size(),
                                      made.data()));
  std::vector<Ort::Value> results(made.begin(), made.end());
  for (size_t i = 0; i < outputs_.size(); ++i) call.Store(outputs_[i], std::move(results[i]));
}

void Kernel::Run(Ort::KernelContext context) {
  if (site_.gpu) site_.memory.CountRun(hand_);
  Call call(context, site_);
  Batch inputs(site_.gpu);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Ort::ConstValue value = call.Input(inputs_[i].index);
    // For a plugin, the `MemcpyFromHost` of 1.24 leaves its result on the host.
    if (site_.gpu && !IsOnGpu(value)) value = call.Detach(inputs_[i].index);
    inputs.Add(value.GetTensorRawData(), plan_.input(i)->dtype, ShapeOf(value),
               inputs_[i].channels_last);
  }
  std::unique_ptr<Runner> runner = Take(call.stream);
  runner->Bind(plan_, guard_, inputs.tensors);
  std::string reason = ReplacedWeight(call);
  if (!reason.empty() && !FallbackSession(call))
    throw std::runtime_error(Cat(title_, ": ", reason, ", and ONNX Runtime cannot run this part"));
  if (reason.empty())
    reason = runner->fallback_reason.empty() ? ExtremeInput(call) : runner->fallback_reason;
  if (reason.empty() || !FallbackSession(call)) reason = RunPlan(call, *runner, inputs.tensors);
  if (!reason.empty() && !FallbackSession(call)) throw std::runtime_error(reason);
  if (!reason.empty()) RunFallback(call, reason);
  const std::lock_guard lock(mutex_);
  idle_.emplace(call.stream, std::move(runner));
}

}  // namespace detfuse::ort
