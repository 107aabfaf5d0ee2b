// How plans load and launch.
#include "codegen/cuda/nvrtc.h"
#include "runtime/device.h"
#include "runtime/parallel.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr char kRelu[] = "graph @g(%x: f32[n,c]) { %y = relu(%x) return %y }";

// The simulator, with some of its functions watched or made to fail.
class ScriptedDriver : public testing::Test {
 protected:
  ScriptedDriver() {
    real = Must(OpenSimulator());
    images.clear();
    live = 0;
    calls_left = -1;
    driver_ = real;
    Count<&Driver::cuMemAlloc_v2, 1>(driver_.cuMemAlloc_v2);
    Count<&Driver::cuMemFree_v2, -1>(driver_.cuMemFree_v2);
    Count<&Driver::cuModuleLoadData, 1>(driver_.cuModuleLoadData);
    Count<&Driver::cuModuleUnload, -1>(driver_.cuModuleUnload);
    Count<&Driver::cuCtxPushCurrent_v2, 1>(driver_.cuCtxPushCurrent_v2);
    Count<&Driver::cuCtxPopCurrent_v2, -1>(driver_.cuCtxPopCurrent_v2);
    Count<&Driver::cuDevicePrimaryCtxRetain, 1>(driver_.cuDevicePrimaryCtxRetain);
    Count<&Driver::cuDevicePrimaryCtxRelease_v2, -1>(driver_.cuDevicePrimaryCtxRelease_v2);
    Count<&Driver::cuLaunchKernel, 0>(driver_.cuLaunchKernel);
    Count<&Driver::cuGraphCreate, 1>(driver_.cuGraphCreate);
    Count<&Driver::cuGraphDestroy, -1>(driver_.cuGraphDestroy);
    Count<&Driver::cuGraphAddKernelNode_v2, 0>(driver_.cuGraphAddKernelNode_v2);
    Count<&Driver::cuGraphInstantiateWithFlags, 1>(driver_.cuGraphInstantiateWithFlags);
    Count<&Driver::cuGraphExecDestroy, -1>(driver_.cuGraphExecDestroy);
    Count<&Driver::cuGraphLaunch, 0>(driver_.cuGraphLaunch);
    Count<&Driver::cuMemcpyHtoDAsync_v2, 0>(driver_.cuMemcpyHtoDAsync_v2);
  }

  // `kChange` is the number of resources that a call takes. One that frees never fails.
  template <auto kFunction, int kChange, class... Arguments>
  static void Count(cu::Result (*&slot)(Arguments...)) {
    slot = [](Arguments... arguments) {
      constexpr cu::Result kOutOfMemory = 2;
      if (kChange >= 0 && calls_left-- == 0) return kOutOfMemory;
      const cu::Result result = (real.*kFunction)(arguments...);
      if (result == 0) live += kChange;
      return result;
    };
  }

  StatusOr<std::shared_ptr<const LoadedPlan>> Load(const Plan& plan, int arch = 80) {
    ASSIGN_OR_RETURN(const auto gpu, Gpu::Open(driver_, Must(FindGpu(driver_, arch))));
    return LoadedPlan::Load(gpu, plan);
  }

  static inline Driver real;
  static inline std::vector<std::string> images;
  static inline int live = 0, calls_left = -1;
  Driver driver_;
};

TEST_F(ScriptedDriver, LoadsTheCubinAndNeverThePtxIfTheCubinFits) {
  static Plan plan;
  plan = Must(Compile(ParseGraph("graph @g(%x: f32[1]) { %y = relu(%x) return %y }"), {})).plan;
  driver_.cuModuleLoadData = [](cu::Module* module, const void* image) {
    images.emplace_back(static_cast<const char*>(image), 4);
    return real.cuModuleLoadData(module, plan.modules[0].assembly.c_str());
  };
  Must(Load(plan));
  EXPECT_THAT(images, ElementsAre("\177ELF"));
}

TEST_F(ScriptedDriver, APlanForANewerGpuIsRefusedAtLoadWithBothArchitectures) {
  const Plan plan = Must(Compile(ParseGraph(kRelu), At(Precision::kFp32, 90))).plan;
  EXPECT_THAT(ErrorOf(Load(plan, 75)),
              AllOf(HasSubstr("built for sm_90"), HasSubstr("sm_75, driver for CUDA 13.0")));
}

TEST_F(ScriptedDriver, AFailureAtAnyCallLeaksNothing) {
  const Plan plan =
      Must(Compile(ParseGraph(R"(graph @g(%x: f32[1,4,4,4], %boxes: f32[2,4], %batch: i64[2]) {
    %b = random 1 1 : f32[4]  %0 = roi_align(%boxes, %batch, %x) {size=[2,2]}  %y = bias_add(%0, %b)
    return %y })"),
                   {}))
          .plan;
  const std::vector<Tensor> inputs = RandomInputs(plan.inputs, {}),
                            outputs = Must(AllocateOutputs(plan, inputs));
  const auto run = [&]() -> Status {
    ASSIGN_OR_RETURN(const auto loaded, Load(plan));
    return Execution(loaded, {}).RunOnHost(inputs, outputs);
  };
  driver_.cuCtxPushCurrent_v2 = [](cu::Context context) {
    return ++live, real.cuCtxPushCurrent_v2(context);
  };
  int failures = 0;
  for (Status status; calls_left = failures, !(status = run()).ok(); ++failures) {
    ASSERT_THAT(ErrorOf(status), HasSubstr("CUDA_ERROR_OUT_OF_MEMORY"));
    ASSERT_EQ(live, 0) << status;
  }
  EXPECT_GT(failures, 10);
  EXPECT_EQ(live, 0);
}

TEST(Toolchain, AMismatchNamesTheVersionsAndWhatToInstall) {
  if (Must(Nvrtc::Find(80)).version() < 13000) GTEST_SKIP() << "NVRTC 12 has neither mismatch";
  EXPECT_THAT(ErrorOf(Nvrtc::Find(80, 12040)),
              AllOf(HasSubstr("driver for CUDA 12.4"), HasSubstr("NVRTC 13."),
                    HasSubstr("Install a CUDA 12")));
  EXPECT_THAT(ErrorOf(Nvrtc::Find(61)), AllOf(HasSubstr("sm_61"), HasSubstr("targets only sm_75"),
                                              HasSubstr("Install a CUDA 12")));
}

TEST(Execution, RefusesTensorsThatDoNotFit) {
  Subject relu(kRelu);
  const Tensor x = relu.Inputs({{"n", 2}, {"c", 4}})[0];
  const auto error = [&](const std::function<void(Tensor&)>& spoil) {
    Tensor y = Must(Tensor::Allocate(DType::kF32, {2, 4}));
    spoil(y);
    return ErrorOf(relu.execution().RunOnHost({x}, {y}));
  };
  EXPECT_EQ(error([](Tensor&) {}), "OK");
  EXPECT_THAT(error([](Tensor& y) { y.shape[1] = 3; }),
              HasSubstr("\"y\": it is f32[2,3] but the result is f32[2,4]"));
  EXPECT_THAT(error([](Tensor& y) { y.strides[0] = 3; }), HasSubstr("make its elements overlap"));
  EXPECT_THAT(error([](Tensor& y) { y.data += 2; }),
              HasSubstr("not a multiple of the element size"));
  EXPECT_THAT(error([](Tensor& y) { y.data = nullptr; }), HasSubstr("null"));
}

TEST(Execution, GrowsItsWorkspaceAndSharesItsPlanAcrossThreads) {
  const Graph graph = ParseGraph(R"(graph @g(%x: f32[1,4,h,5]) {
    %0 = max_pool(%x) {kernel=[1,3]}  %y = max_pool(%0) {kernel=[1,3]} return %y })");
  const auto gpu = TestGpu();
  const auto loaded = Must(
      LoadedPlan::Load(gpu, Must(Compile(graph, At(Precision::kFp32, gpu->info().arch))).plan));
  ParallelFor(4, 4, [&](int64_t thread) {
    Execution execution(loaded, {});
    for (const int h : {1, 300, 2, 900}) {
      const std::vector<Tensor> inputs = RandomInputs(loaded->plan().inputs, {{"h", h}}, thread);
      const std::vector<Tensor> outputs = Must(AllocateOutputs(loaded->plan(), inputs));
      Must(execution.RunOnHost(inputs, outputs));
      const float* x = inputs[0].as<float>();
      for (int row = 0; row < 4 * h; ++row)
        ASSERT_EQ(outputs[0].as<float>()[row], *std::max_element(x + 5 * row, x + 5 * row + 5));
    }
  });
}

TEST(Execution, RefusesAGridPastItsLimit) {
  Plan plan = Must(Compile(ParseGraph(kRelu), {})).plan;
  for (Variant& variant : plan.steps[0].variants) variant.launches[0].blocks = int64_t{1} << 32;
  const std::vector<Tensor> x = RandomInputs(plan.inputs, {{"n", 1}, {"c", 1}});
  EXPECT_THAT(ErrorOf(Execution(Must(LoadedPlan::Load(SimulatedGpu(), plan)), {}).RunOnHost(x, x)),
              HasSubstr("past the grid limit"));
}

TEST(Execution, RunsMoreBoxesThanAGridHasRows) {
  Subject roi(R"(graph @g(%x: f32[2,2,16,16], %boxes: f32[rois,4], %batch: i64[rois]) {
    %y = roi_align(%boxes, %batch, %x) {size=[1,1], ratio=1} return %y })");
  roi.Check(roi.Inputs({{"rois", 66000}}));
  EXPECT_EQ(roi.Launched(), "layout; roi_align");
}

// The second image of each tensor lies 2^31 elements and more after the first. The memory between
// is allocated but never touched.
class FarApart : public testing::TestWithParam<const char*> {};

TEST_P(FarApart, ImagesAreIndexedIn64Bits) {
  Subject subject(
      Cat("graph @g(%x: f16[2,8,4,4] channels_last, %boxes: f32[2,4]) { %batch = constant [1, 0] : "
          "i64[2]",
          "%w = random 1 0.3 : f16[8,8,3,3] %d = random 2 0.3 : f16[8,1,3,3] %y = ", GetParam(),
          " return %y }"));
  const Gpu& gpu = subject.execution().loaded().gpu();
  for (const int skew : {0, 1}) {  // The fast variant and the fallback.
    std::vector<Tensor> near = subject.Inputs();
    if (skew != 0) near[0] = OffByOneElement(near[0]);
    const Tensor expected = subject.Check(near)[0];
    const auto apart = [&](Tensor tensor) {
      tensor.strides[0] = (int64_t{1} << 31) + 1024;
      return Must(gpu.AllocateLike(tensor));
    };
    const auto image = [](Tensor tensor, int n) {
      tensor.data += n * tensor.strides[0] * SizeOf(tensor.dtype);
      tensor.shape[0] = 1;
      return tensor;
    };
    const Tensor x = apart(near[0]), y = apart(expected),
                 got = Must(AllocateOutputs(subject.plan(), near))[0];
    const std::vector<Tensor> inputs = {x, Must(Stage(gpu, {near[1]}, nullptr))[0]};
    for (const int n : {0, 1}) Must(gpu.Upload(image(near[0], n), image(x, n), nullptr));
    Must(subject.execution().Run(inputs, {y}));
    for (const int n : {0, 1}) Must(gpu.Download(image(y, n), image(got, n), nullptr));
    Must(gpu.Synchronize(nullptr));
    EXPECT_EQ(Elements(got), Elements(expected)) << subject.Launched();
  }
}

INSTANTIATE_TEST_SUITE_P(Family, FarApart,
                         testing::Values("relu(%x)", "conv(%x, %w)", "conv(%x, %d) {groups=8}",
                                         "max_pool(%x) {kernel=[2,2]}",
                                         "roi_align(%boxes, %batch, %x) {size=[2,2], scale=0.25}"));

}  // namespace
}  // namespace detfuse
