// How plans load and launch.
#include "base/parallel.h"
#include "codegen/cuda/nvrtc.h"
#include "runtime/cuda/gpu.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr char kRelu[] = "graph @g(%x: f32[n,c]) { %y = relu(%x) return %y }";

// The simulator, with some of its functions replaced.
class ScriptedDriver : public testing::Test {
 protected:
  ScriptedDriver() {
    driver_ = real = SimulatorOrSkip();
    images.clear();
  }

  StatusOr<std::shared_ptr<const GpuExecutable>> Load(const Plan& plan, int arch = 80) {
    ASSIGN_OR_RETURN(const auto gpu, Gpu::Open(driver_, Must(FindGpu(driver_, arch))));
    return GpuExecutable::Load(gpu, plan);
  }

  static inline Driver real;
  static inline std::vector<std::string> images;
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
      GpuExecutable::Load(gpu, Must(Compile(graph, At(Precision::kFp32, gpu->info().arch))).plan));
  ParallelFor(4, 4, [&](int64_t thread) {
    const auto execution = loaded->Start({});
    for (const int h : {1, 300, 2, 900}) {
      const std::vector<Tensor> inputs = RandomInputs(loaded->plan().inputs, {{"h", h}}, thread);
      const std::vector<Tensor> outputs = Must(AllocateOutputs(loaded->plan(), inputs));
      Must(execution->RunOnHost(inputs, outputs));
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
  EXPECT_THAT(ErrorOf(Must(GpuExecutable::Load(SimulatedGpu(), plan))->Start({})->RunOnHost(x, x)),
              HasSubstr("past the grid limit"));
}

TEST(Execution, RunsMoreBoxesThanAGridHasRows) {
  Subject roi(R"(graph @g(%x: f32[2,2,16,16], %boxes: f32[rois,4], %batch: i64[rois]) {
    %y = roi_align(%boxes, %batch, %x) {size=[1,1], ratio=1} return %y })");
  roi.Check(roi.Inputs({{"rois", 66000}}));
  EXPECT_EQ(roi.Launched(), "layout; roi_align");
}

}  // namespace
}  // namespace detfuse
