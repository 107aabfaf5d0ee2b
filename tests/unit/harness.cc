#include "tests/unit/harness.h"

#include <cstdlib>

#include "codegen/cuda/nvrtc.h"
#include "compiler/compare.h"
#include "ir/text.h"
#include "ops/interpreter.h"
#include "ops/ops.h"
#include "passes/analysis/ranges.h"
#include "runtime/artifact.h"
#include "runtime/cuda/gpu.h"
#include "runtime/random.h"

namespace detfuse {

// A test gets the threads that it asks for, on any machine.
[[maybe_unused]] static const int oversubscribed = setenv("DETFUSE_OVERSUBSCRIBE", "1", 1);

StatusOr<double> RelativeError(const Tensor& got, const Tensor& expected, double step) {
  const Tensor slack =
      step > 0 ? Floats(got.shape, std::vector<float>(got.size(), step)) : Tensor();
  ASSIGN_OR_RETURN(const Difference worst, Compare(got, expected, step > 0 ? &slack : nullptr));
  return worst.error;
}

double QuantiserStep(const Node& output) {
  double step = 0;
  NodeSet seen;
  WalkBack({&output}, [&](const Node* node) {
    if (node->is(op::kQuantize)) step = std::max(step, 1.0);
    if (node->is(op::kDequantize)) {
      const Node* scales = node->operands[1];
      while (scales->is(op::kReshape)) scales = &scales->data();
      if (scales->is(OpKind::kConstant))
        step = std::max<double>(step, LargestMagnitude(scales->value));
    }
    return node->is(OpKind::kView) && seen.insert(node).second;
  });
  return step;
}

Graph ParseGraph(std::string_view text) { return Must(Parse(text, Ops())); }

bool OnHardware() { return Environment("DETFUSE_TEST_DEVICE") == "cuda"; }

Driver SimulatorOrSkip() {
  if (!OnHardware()) return Must(OpenSimulator());
  [] { GTEST_SKIP() << "it uses the simulator, and would waste a GPU machine's time"; }();
  // GoogleTest takes this one for the end of a test whose result is on record.
  throw testing::AssertionException({testing::TestPartResult::kSkip, __FILE__, __LINE__, ""});
}

std::shared_ptr<Gpu> SimulatedGpu(int arch, int multiprocessors) {
  const Driver driver = SimulatorOrSkip();
  GpuInfo info = Must(FindGpu(driver, arch));
  info.multiprocessors = multiprocessors;
  return Must(Gpu::Open(driver, info));
}

std::shared_ptr<Gpu> TestGpu(int arch, int multiprocessors) {
  if (!OnHardware()) return SimulatedGpu(arch, multiprocessors);
  static const Driver driver = Must(OpenCudaDriver());
  // Held to the end, since a context takes long to create.
  static const auto* gpu = new auto(Must(Gpu::Open(driver, Must(FindGpu(driver, std::nullopt)))));
  return *gpu;
}

Tensor Floats(const Ints& shape, const std::vector<float>& values) {
  return Must(Tensor::FromBytes(
      DType::kF32, shape,
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}));
}

Tensor Indices(const Ints& values) {
  return Must(Tensor::FromBytes(
      DType::kI64, {std::ssize(values)},
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int64_t)}));
}

std::vector<float> Elements(const Tensor& tensor) {
  const Tensor dense = Must(Convert(tensor, DType::kF32));
  return {dense.as<float>(), dense.as<float>() + dense.size()};
}

std::vector<Tensor> RandomInputs(const std::vector<Port>& ports, const Bindings& sizes,
                                 uint64_t seed) {
  std::vector<Tensor> inputs;
  for (const auto& [name, type] : ports) {
    const Ints shape = Evaluate(type.shape, sizes);
    const Tensor& tensor =
        inputs.emplace_back(Must(Tensor::Allocate(type.dtype, shape, type.layout)));
    seed += 1000003;
    if (name != "boxes") {
      FillRandom(tensor, seed, IsFloat(type.dtype) ? -1 : 0, IsFloat(type.dtype) ? 1 : 2);
      continue;
    }
    FillRandom(tensor, seed + 2, -4, 4);  // What is left of these is a rotated box's angle.
    Tensor corners = tensor;
    corners.shape[1] = 2;
    FillRandom(corners, seed, -3, 9);
    corners.data += 2 * SizeOf(type.dtype);
    FillRandom(corners, seed + 1, 7, 20);
  }
  return inputs;
}

namespace {

// The gaps hold 0xff bytes: NaN, should a kernel read one.
Tensor Relocate(const Tensor& tensor, const Ints& strides, int skew) {
  Tensor moved{tensor.dtype, tensor.shape, strides};
  const auto [begin, end] = moved.span();
  const auto memory = std::make_shared<std::vector<std::byte>>(end - begin + skew, std::byte{0xff});
  moved.data = memory->data() + skew - begin;
  moved.owner = memory;
  CopyElements(tensor, moved);
  return moved;
}

// The same strides, in memory that ends at a page that faults.
std::vector<Tensor> Fenced(std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors) {
    const auto [begin, end] = tensor.span();
    const HostMemory memory = Must(AllocateFenced(end - begin));
    std::copy(tensor.data + begin, tensor.data + end, memory.get());
    tensor.data = memory.get() - begin;
    tensor.owner = memory;
  }
  return tensors;
}

}  // namespace

Tensor OffByOneElement(const Tensor& tensor) {
  return Relocate(tensor, tensor.strides, SizeOf(tensor.dtype));
}

Tensor Spread(const Tensor& tensor, int axis, int factor) {
  Ints strides = tensor.strides;
  for (int64_t& stride : strides) {
    if (std::abs(stride) >= std::abs(tensor.strides[axis])) stride *= std::abs(factor);
  }
  if (factor < 0) strides[axis] = -strides[axis];
  return Relocate(tensor, strides, 0);
}

CompileOptions Forcing(std::string_view text, CompileOptions options, const std::string& name) {
  CompileOptions all = options;
  all.all_candidates = all.source_only = true;
  all.shortlist = 1;
  const bool chain = name.starts_with("chain");
  for (const Step& step : Must(Compile(ParseGraph(text), all)).plan.steps) {
    const bool pair = step.shape.find('|') != std::string::npos;
    options.tuned[step.shape] = {pair == chain ? name : step.variants[0].candidate,
                                 pair && !chain ? 9.0 : 1.0};
  }
  return options;
}

void ExpectCleanCompilation(const Plan& plan) {
  for (const Module& module : plan.modules) {
    // Where a kernel does not say how many blocks to fit, ptxas may trade one register for another.
    const bool conv = module.name.find("conv") != std::string::npos;
    EXPECT_LE(ReadResources(module.log).spill_bytes, conv ? 0 : 4) << module.name;
    EXPECT_THAT(module.log, Not(testing::ContainsRegex("warning|C75[0-9][0-9]"))) << module.name;
    // With fewer, the warpgroups would wait for ever for those that they borrow.
    if (module.assembly.find("setmaxnreg") != std::string::npos) {
      EXPECT_EQ(ReadResources(module.log).registers, 168) << module.name;
    }
  }
}

Subject::Subject(Graph graph, const CompileOptions& options)
    : graph_(std::move(graph)), tolerance_(Tolerance(graph_, options.precision)) {
  if (options.cpu) {
    compiled_ = Must(Compile(graph_, options));
    executable_ = Must(CpuExecutable::Load(compiled_.plan));
  } else {
    const std::shared_ptr<Gpu> gpu =
        TestGpu(options.arch, options.gpu ? options.gpu->multiprocessors : 2);
    CompileOptions own = options;
    own.arch = gpu->info().arch;
    own.driver_version = gpu->driver().version;
    compiled_ = Must(Compile(graph_, own));
    executable_ = Must(GpuExecutable::Load(gpu, compiled_.plan));
  }
  execution_ = executable_->Start({.separate_buffers = true, .threads = 1});
}

std::vector<Tensor> Subject::Check(const std::vector<Tensor>& inputs, std::vector<Tensor> outputs) {
  std::vector<Tensor> as_modelled;
  for (const Port& port : graph_.InputPorts())
    as_modelled.push_back(Must(Convert(inputs[as_modelled.size()], port.type.dtype)));
  const Results expected = Must(Interpret(graph_, as_modelled));
  if (outputs.empty()) outputs = Must(AllocateOutputs(plan(), inputs));
  if (!executable_->gpu_ordinal()) {
    CheckOnCpu(inputs, outputs, expected.outputs);
    return Trim(outputs, Must(execution_->ResultShapes()));
  }

  // First with exact allocations, which expose overruns, and then with slots that are reused.
  const auto shared_workspace = executable_->Start({});
  for (Execution* execution : {execution_.get(), shared_workspace.get()}) {
    Must(execution->RunOnHost(inputs, outputs));
    Expect(Trim(outputs, Must(execution->ResultShapes())), expected.outputs);
  }
  return Trim(outputs, Must(execution_->ResultShapes()));
}

void Subject::Expect(const std::vector<Tensor>& outputs,
                     const std::vector<Tensor>& expected) const {
  for (size_t i = 0; i < outputs.size(); ++i) {
    EXPECT_LE(Must(RelativeError(outputs[i], expected[i], QuantiserStep(*graph_.outputs[i].value))),
              tolerance_)
        << "output " << plan().outputs[i].name << " of " << Launched();
  }
}

// One thread with fenced memory must give the same bits as three that run the plan's artifact, with
// slots that are reused.
void Subject::CheckOnCpu(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                         const std::vector<Tensor>& expected) {
  const std::vector<Tensor> fenced = Fenced(outputs);
  Must(execution_->Run(Fenced(inputs), fenced));
  const std::vector<Ints> shapes = Must(execution_->ResultShapes());
  const std::vector<Tensor> first = Trim(fenced, shapes), second = Trim(outputs, shapes);
  Expect(first, expected);
  const auto stored = Must(CpuExecutable::Load(Must(DecodeArtifact(EncodeArtifact({plan()})))[0]));
  Must(stored->Start({.threads = 3})->Run(inputs, outputs));
  for (size_t i = 0; i < outputs.size(); ++i)
    EXPECT_TRUE(Must(ToBytes(first[i])) == Must(ToBytes(second[i]))) << Launched();
}

std::string Subject::Launched() const {
  std::vector<std::string> steps;
  for (size_t i = 0; i < plan().steps.size(); ++i) {
    if (const auto variant = choices()[i].variant)
      steps.push_back(plan().steps[i].variants[*variant].description);
  }
  return Join(steps, "; ");
}

std::string Subject::Candidates() const {
  std::vector<std::string> names;
  for (size_t i = 0; i < plan().steps.size(); ++i) {
    const auto variant = choices()[i].variant;
    if (variant && !plan().steps[i].variants[*variant].candidate.empty())
      names.push_back(plan().steps[i].variants[*variant].candidate);
  }
  return Join(names, "; ");
}

std::string Subject::GuardFailures() const {
  std::string reasons;
  for (const Choice& choice : choices())
    reasons += choice.reason.empty() ? "" : choice.reason + "\n";
  return reasons;
}

std::string Subject::Refusals() const {
  return Join(compiled_.passes.refusals, "\n",
              [](const Refusal& refusal) { return Cat(refusal.rule, ": ", refusal.reason); });
}

}  // namespace detfuse
