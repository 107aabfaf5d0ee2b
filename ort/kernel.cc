#include "ort/kernel.h"

#include <algorithm>
#include <functional>
#include <list>
#include <span>

#include "ort/model_writer.h"
#include "runtime/tensor.h"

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
      strides = lists_.emplace_back(std::vector<int64_t>{row * shape[2], 1, row, shape[1]}).data();
    }
    tensors.push_back({const_cast<void*>(data), device_, static_cast<int>(shape.size()), dtype,
                       shape.data(), strides, 0});
  }

  Tensors tensors;

 private:
  DLDevice device_;
  std::list<std::vector<int64_t>> lists_;
};

std::vector<int64_t> ShapeOf(Ort::ConstValue value) {
  ONNXTensorElementDataType type{};
  const int64_t* extents = nullptr;
  size_t rank = 0;
  Ort::ThrowOnError(
      Ort::GetApi().GetTensorElementTypeAndShapeDataReference(value, &type, &extents, &rank));
  return {extents, extents + rank};
}

std::string_view BytesOf(Ort::ConstValue value) {
  return {static_cast<const char*>(value.GetTensorRawData()), value.GetTensorSizeInBytes()};
}

size_t HashOf(Ort::ConstValue value) { return std::hash<std::string_view>()(BytesOf(value)); }

bool Overlap(std::string_view a, std::string_view b) {
  return std::less()(a.data(), b.data() + b.size()) && std::less()(b.data(), a.data() + a.size());
}

Ort::Value HostTensorLike(Ort::ConstValue value) {
  const auto type = value.GetTensorTypeAndShapeInfo();
  const std::vector<int64_t> shape = type.GetShape();
  return Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(),
                                  type.GetElementType());
}

// A copy of a host's map of floats, which is stored in one layout, in the other.
Ort::Value InOtherLayout(Ort::ConstValue value, bool channels_last) {
  const Ints shape = ShapeOf(value);
  const auto type = value.GetTensorTypeAndShapeInfo().GetElementType();
  const DType dtype = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT     ? DType::kF32
                      : type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16 ? DType::kF16
                                                                      : DType::kBF16;
  const auto view = [&](const void* data, bool last) {
    const int64_t area = shape[2] * shape[3], row = shape[1] * shape[3];
    return Tensor{
        dtype, shape,
        last ? Ints{row * shape[2], 1, row, shape[1]} : Ints{area * shape[1], area, shape[3], 1},
        static_cast<std::byte*>(const_cast<void*>(data))};
  };
  Ort::Value copy = HostTensorLike(value);
  CopyElements(view(value.GetTensorRawData(), channels_last),
               view(copy.GetTensorRawData(), !channels_last));
  return copy;
}

template <class Bits>
bool Reaches(std::string_view bytes, Bits magnitude, Bits limit) {
  Bits found = 0;
  for (const Bits bits :
       std::span(reinterpret_cast<const Bits*>(bytes.data()), bytes.size() / sizeof(Bits)))
    found |= (bits & magnitude) >= limit;
  return found != 0;
}

// Whether a host tensor has a NaN, an infinity, or a number past 2^100 that may soon be one.
bool HasExtremes(Ort::ConstValue value) {
  switch (value.GetTensorTypeAndShapeInfo().GetElementType()) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return Reaches<int32_t>(BytesOf(value), INT32_MAX, (127 + 100) << 23);
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
      return Reaches<int16_t>(BytesOf(value), INT16_MAX, 0x7c00);
    default:
      return false;
  }
}

}  // namespace

void Site::Log(OrtLoggingLevel level, const std::string& message) const {
  const Ort::Status ignored(Ort::GetApi().Logger_LogMessage(
      logger, level, Cat(kName, ": ", message).c_str(), "kernel.cc", __LINE__, "Log"));
}

// One run's tensors, and the copies of them that it needs.
class Kernel::Call {
 public:
  Call(Ort::KernelContext context, const Site& site)
      : context(context), stream(site.gpu ? context.GetGPUComputeStream() : nullptr), site_(site) {}

  Ort::ConstValue Input(size_t index) const {
    const auto copy = copies_.find(index);
    return copy != copies_.end() ? copy->second.GetConst() : context.GetInput(index);
  }

  // Puts a copy, on the plan's device, in an input's place.
  Ort::ConstValue Detach(size_t index) {
    const Ort::ConstValue value = Input(index);
    const auto type = value.GetTensorTypeAndShapeInfo();
    const std::vector<int64_t> shape = type.GetShape();
    const std::string_view bytes = BytesOf(value);
    void* data = site_.gpu
                     ? blocks_.emplace_back(site_.memory.Upload(value, *site_.gpu, stream)).get()
                     : nullptr;
    Ort::Value copy =
        !site_.gpu ? HostTensorLike(value)
                   : Ort::Value::CreateTensor(site_.memory.InfoOf(*site_.gpu), data, bytes.size(),
                                              shape.data(), shape.size(), type.GetElementType());
    if (!site_.gpu) std::ranges::copy(bytes, static_cast<char*>(copy.GetTensorMutableRawData()));
    return copies_.insert_or_assign(index, std::move(copy)).first->second.GetConst();
  }

  // An input on the host, in ONNX's layout.
  Ort::ConstValue Fetch(Slot slot) {
    Ort::ConstValue value = Input(slot.index);
    if (site_.gpu && IsOnGpu(value)) {
      Ort::Value& copy = fetched_.emplace_back(HostTensorLike(value));
      site_.memory.Copy(value, copy.GetTensorMutableRawData(), *site_.gpu, stream);
      value = copy.GetConst();
    }
    return slot.channels_last ? fetched_.emplace_back(InOtherLayout(value, true)).GetConst()
                              : value;
  }

  // The reverse, for an output.
  void Store(Slot slot, Ort::Value value) {
    if (slot.channels_last) value = InOtherLayout(value.GetConst(), false);
    void* data = context.GetOutput(slot.index, ShapeOf(value.GetConst())).GetTensorMutableRawData();
    if (site_.gpu) return site_.memory.Copy(value.GetConst(), data, *site_.gpu, stream);
    std::ranges::copy(BytesOf(value.GetConst()), static_cast<char*>(data));
  }

  const Ort::KernelContext context;
  void* const stream;

 private:
  const Site& site_;
  std::vector<std::shared_ptr<void>> blocks_;
  std::map<size_t, Ort::Value> copies_;
  std::list<Ort::Value> fetched_;
};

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
    Shapes shapes;
    for (const DLTensor& input : inputs) shapes.emplace_back(input.shape, input.shape + input.ndim);
    if (shapes == input_shapes) return;
    input_shapes.reset();
    output_shapes.clear();
    objection.clear();
    try {
      for (size_t i = 0; i < plan.output_count(); ++i)
        output_shapes.push_back(plan.OutputShape(inputs, i));
      guard.WorkspaceSize(inputs);
    } catch (const Error& error) {
      if (error.code() != DETFUSE_INVALID) throw;
      objection = error.what();
    }
    input_shapes = std::move(shapes);
  }

  std::optional<Shapes> input_shapes;
  Shapes output_shapes;   // Too few if the plan refuses those.
  std::string objection;  // To those, if there is any.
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
      fallback_(std::move(model), site.options) {
  // On the CPU, ONNX Runtime's keep or drop a NaN by where it lies, and know no infinity.
  static const std::set<std::string> kComparing = {"GlobalMaxPool", "MaxPool", "PRelu", "ReduceMax",
                                                   "ReduceMin"};
  for (const Ort::ConstNode& node : nodes) {
    pools_boxes_ |= node.GetOperatorType() == "RoiAlign";
    compares_ |= !site.gpu && kComparing.contains(node.GetOperatorType());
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
  for (size_t i = 0; const detfuse_port* port = plan_.output(i); ++i)
    outputs_.push_back(results.at(port->name));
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

// To the values of the inputs.
std::string Kernel::Objection(const Call& call) const {
  for (size_t i = 0; compares_ && i < inputs_.size(); ++i) {
    if (HasExtremes(call.Input(inputs_[i].index)))
      return Cat(Quoted(plan_.input(i)->name), " has a value that is not finite, or nearly so");
  }
  return "";
}

void Kernel::RunPlan(Call& call, Runner& runner, Tensors& inputs) {
  if (runner.output_shapes.size() < outputs_.size()) throw std::runtime_error(runner.objection);
  Batch outputs(site_.gpu);
  std::vector<std::string_view> written;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const std::vector<int64_t>& shape = runner.output_shapes[i];
    const Ort::ConstValue value(call.context.GetOutput(outputs_[i].index, shape));
    outputs.Add(written.emplace_back(BytesOf(value)).data(), plan_.output(i)->dtype, shape,
                outputs_[i].channels_last);
  }
  // A caller may bind an output to an input's memory, as for a recurrent state.
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const std::string_view read = BytesOf(call.Input(inputs_[i].index));
    if (std::ranges::any_of(written, std::bind_front(Overlap, read)))
      inputs[i].data = const_cast<void*>(call.Detach(inputs_[i].index).GetTensorRawData());
  }
  runner.context = call.context.GetOrtKernelContext();
  runner.execution.SetStream(call.stream);
  runner.execution.Run(inputs, outputs.tensors);
  const bool invalid = pools_boxes_ && runner.execution.InvalidBoxes() > 0;
  runner.execution.SetStream(nullptr);  // The session destroys its streams before its kernels.
  if (!invalid || !fallback_.session()) return;
  // New releases refuse a box that names no image, and 1.24 would read past the end of the map.
  const auto has_wild_box = [&](Slot slot) {
    return ShapeOf(call.Input(slot.index)).size() != 4 && HasExtremes(call.Fetch(slot));
  };
  if (std::ranges::none_of(inputs_, has_wild_box))
    throw std::runtime_error(Cat(title_, ": a box names no image, or is not finite"));
  RunFallback(call, "a box is not finite");
}

void Kernel::RunFallback(Call& call, const std::string& reason) {
  if (!told_.test_and_set())
    site_.Log(ORT_LOGGING_LEVEL_INFO, Cat("left a run of ", title_, ": ", reason));
  Ort::Session& session = *fallback_.session();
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
  if (!reason.empty() && !fallback_.session())
    throw std::runtime_error(Cat(title_, ": ", reason, ", and ONNX Runtime cannot run this part"));
  if (reason.empty()) reason = runner->objection.empty() ? Objection(call) : runner->objection;
  if (!reason.empty() && fallback_.session()) {
    RunFallback(call, reason);
  } else {
    RunPlan(call, *runner, inputs.tensors);
  }
  const std::lock_guard lock(mutex_);
  idle_.emplace(call.stream, std::move(runner));
}

}  // namespace detfuse::ort
