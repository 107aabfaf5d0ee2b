// Each call of the driver fails in turn. The outcome is the right result or a named error, nothing
// leaks, and the same objects work once the driver does.
#include "compiler/compare.h"
#include "ops/interpreter.h"
#include "runtime/cuda/gpu.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

constexpr char kModel[] = R"(graph @g(%x: f16[1,64,h,8], %boxes: f32[2,4], %batch: i64[2]) {
  %w = random 1 0.1 : f16[32,64,3,3]
  %0 = conv(%x, %w) {pads=[1,1,1,1]}
  %y = roi_align(%boxes, %batch, %0) {size=[2,2], scale=0.5}
  return %y })";

// What each function takes or gives back. One that gives back does so even as it reports a failure.
const std::map<std::string, int> kChanges = {{"cuMemAlloc_v2", 1},
                                             {"cuMemFree_v2", -1},
                                             {"cuModuleLoadData", 1},
                                             {"cuModuleUnload", -1},
                                             {"cuCtxPushCurrent_v2", 1},
                                             {"cuCtxPopCurrent_v2", -1},
                                             {"cuDevicePrimaryCtxRetain", 1},
                                             {"cuDevicePrimaryCtxRelease_v2", -1},
                                             {"cuGraphCreate", 1},
                                             {"cuGraphDestroy", -1},
                                             {"cuGraphInstantiateWithFlags", 1},
                                             {"cuGraphExecDestroy", -1},
                                             {"cuEventCreate", 1},
                                             {"cuEventDestroy_v2", -1}};

struct Script {
  Driver real;
  int live = 0, calls = 0, failing = -1;
  std::string failed;
  std::set<std::string> called;
} script;

template <class Call>
cu::Result Intercept(const std::string& name, const Call& call) {
  constexpr cu::Result kOutOfMemory = 2;
  script.called.insert(name);
  const int change = kChanges.contains(name) ? kChanges.at(name) : 0;
  const bool fails = !name.starts_with("cuGetError") && script.calls++ == script.failing;
  if (fails) script.failed = name;
  // A wait that fails has still waited.
  const cu::Result result =
      fails && change >= 0 && !name.ends_with("Synchronize") ? kOutOfMemory : call();
  if (result == 0) script.live += change;
  return fails ? kOutOfMemory : result;
}

Driver FailingDriver() {
  Driver driver = script.real = SimulatorOrSkip();
#define DETFUSE_INTERCEPT(name, ...)                                         \
  driver.name = [](auto... arguments) {                                      \
    return Intercept(#name, [&] { return script.real.name(arguments...); }); \
  };
  DETFUSE_DRIVER_FUNCTIONS(DETFUSE_INTERCEPT)
#undef DETFUSE_INTERCEPT
  return driver;
}

// What failed is tried once more, and must then work.
template <class Attempt>
auto Retrying(const Attempt& attempt) {
  auto first = attempt();
  if (first.ok()) return first;
  EXPECT_THAT(ErrorOf(first), testing::ContainsRegex(".: CUDA_ERROR_")) << script.failed;
  return attempt();
}

class DriverFaults : public testing::TestWithParam<int> {};

TEST_P(DriverFaults, EndInTheRightResultOrANamedErrorAndLeakNothing) {
  const int arch = GetParam();
  const Driver driver = FailingDriver();
  const Graph graph = ParseGraph(kModel);
  const Plan plan =
      Must(Compile(graph, Forcing(kModel, At(Precision::kFp16, arch), "wgmma-64x32-turns"))).plan;
  std::vector<std::vector<Tensor>> calls;
  std::vector<Tensor> expected;
  for (const int height : {1, 2}) {
    calls.push_back(RandomInputs(plan.inputs, {{"h", height}}));
    expected.push_back(Must(Interpret(graph, calls.back())).outputs[0]);
  }
  // With verdicts on record, only the first pass holds the Hopper kernel's check.
  const TemporaryFolder checks;
  const auto serve = [&] {
    const GpuInfo info = Must(Retrying([&] { return FindGpu(driver, arch); }));
    const auto gpu = Must(Retrying([&] { return Gpu::Open(driver, info); }));
    const auto loaded =
        Must(Retrying([&] { return GpuExecutable::Load(gpu, plan, {checks.path()}); }));
    const auto execution = loaded->Start({});
    for (size_t i = 0; i < calls.size(); ++i) {
      const std::vector<Tensor> outputs = Must(AllocateOutputs(plan, calls[i]));
      Must(Retrying([&] { return execution->RunOnHost(calls[i], outputs); }));
      EXPECT_LE(Must(RelativeError(outputs[0], expected[i])), 1e-2);
    }
    EXPECT_EQ(Must(Retrying([&] { return execution->InvalidBoxes(); })), 0);
    Must(Retrying([&] { return gpu->Time(nullptr, [] { return OkStatus(); }); }));
  };
  script.failing = -1;
  serve();
  for (script.failing = 0; script.failing < script.calls; ++script.failing) {
    script.calls = script.live = 0;
    EXPECT_NO_THROW(serve()) << "call " << script.failing << ", " << script.failed;
    // Without its context nothing can be freed, and the memory goes when that does.
    if (script.failed == "cuCtxPushCurrent_v2") continue;
    EXPECT_EQ(script.live, 0) << "call " << script.failing << ", " << script.failed;
  }
  for (const char* name : {"cuMemAlloc_v2", "cuGraphExecKernelNodeSetParams_v2", "cuEventRecord"})
    EXPECT_TRUE(script.called.contains(name)) << name;
  EXPECT_EQ(script.called.contains("cuTensorMapEncodeIm2col"), arch == 90);
}

INSTANTIATE_TEST_SUITE_P(Arch, DriverFaults, testing::Values(80, 90));

}  // namespace
}  // namespace detfuse
