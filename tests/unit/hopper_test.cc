// What leads from the Hopper conv back to `mma.sync`: refusals, guards and the check on first use.
#include <dlfcn.h>

#include "absl/strings/str_replace.h"
#include "codegen/cuda/nvrtc.h"
#include "runtime/random.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kConv[] = R"(graph @g(%x: f16[n,16,h,9] channels_last) {
  %w = random 1 0.2 : f16[24,16,3,2]  %0 = conv(%x, %w) {pads=[2,1,1,0]}  %y = relu(%0)
  return %y })";

CompileOptions OnWgmma(std::string_view text = kConv) {
  return Forcing(text, At(Precision::kFp16, 90), "wgmma-128x32");
}

TEST(HopperFallback, EachGuardLeadsToMma) {
  SKIP_WITHOUT_HOPPER();
  Subject conv(kConv, OnWgmma());
  const Tensor x = conv.Inputs({{"n", 2}, {"h", 7}})[0];
  Tensor repeated = x;
  repeated.strides[0] = 0;
  const auto expect = [&](const Tensor& map, std::string_view launched, const char* reason) {
    conv.Check({map});
    EXPECT_EQ(conv.Launched(), launched);
    EXPECT_THAT(conv.GuardFailures(), HasSubstr(reason));
    EXPECT_EQ(conv.GuardFailures().empty(), *reason == 0);
  };
  expect(x, "conv_wgmma", "");
  expect(Spread(x, 2, 3), "conv_wgmma", "");
  expect(conv.Inputs({{"n", 1}, {"h", 1}})[0], "conv_wgmma", "");
  expect(conv.Inputs({{"n", 0}, {"h", 7}})[0], "", "");
  expect(Spread(x, 2, -1), "conv_mma", "stride 2 of input \"x\" is -144 but must be at least 1");
  expect(repeated, "conv_mma", "stride 0 of input \"x\" is 0");
  expect(OffByOneElement(x), "layout + conv_mma", "modulo 16 is 2");
  conv.Check(conv.Inputs({{"n", 1}, {"h", 0}}));
  EXPECT_THAT(conv.Launched(), HasSubstr("conv_mma"));
}

TEST(HopperFallback, AChainComesApart) {
  SKIP_WITHOUT_HOPPER();
  constexpr char kChain[] = R"(graph @g(%x: f16[2,16,7,9] channels_last) {
    %w = random 1 0.2 : f16[24,16,3,3]  %v = random 2 0.2 : f16[8,24,1,1]
    %0 = conv(%x, %w)  %1 = relu(%0)  %y = conv(%1, %v)
    return %y })";
  Subject chain(kChain, Forcing(kChain, At(Precision::kFp16, 90), "chain-128x32"));
  const Tensor x = chain.Inputs()[0];
  chain.Check({x});
  EXPECT_EQ(chain.Launched(), "conv_wgmma");
  const std::vector<Tensor> y = chain.Check({Spread(x, 2, -1)});
  EXPECT_EQ(chain.Launched(), "conv_mma + conv_mma");
  chain.Check({OffByOneElement(x)});
  EXPECT_EQ(chain.Launched(), "layout + conv_mma + conv_mma");
  EXPECT_EQ(LayOutWorkspace(chain.plan(), Must(Bind(chain.plan(), {x}, y))).bytes, 0);
}

TEST(HopperFallback, FiltersGivenAtRunTime) {
  SKIP_WITHOUT_HOPPER();
  constexpr char kText[] =
      "graph @g(%x: f16[1,16,6,6] channels_last, %w: f16[24,16,2,3] channels_last) { %y = conv(%x, "
      "%w) return %y }";
  Subject conv(kText, OnWgmma(kText));
  const std::vector<Tensor> inputs = conv.Inputs();
  conv.Check(inputs);
  EXPECT_EQ(conv.Launched(), "conv_wgmma");
  conv.Check({inputs[0], Spread(inputs[1], 2, 2)});
  EXPECT_EQ(conv.Launched(), "conv_mma");
}

TEST(HopperFallback, EachRefusalIsStated) {
  SKIP_WITHOUT_HOPPER();
  const std::pair<const char*, const char*> cases[] = {
      {"%w = random 1 0.2 : f32[8,16,1,1] %y = conv(%x, %w) {strides=[9,1]}", "the stride is 9"},
      {"%w = random 1 0.2 : f32[8,16,1,1] %y = conv(%x, %w) {pads=[129,0,0,0]}", "padding is 129"},
      {"%w = random 1 0.2 : f32[16,8,1,1] %y = conv(%x, %w) {groups=2}", "has groups"},
      {"%w = random 1 0.2 : f32[8,16,3,3] %y = conv_transpose(%x, %w) {strides=[2,2]}",
       "must tile"},
      {"%w = random 1 0.2 : f32[8,3,3,3] %y = conv(%image, %w)", "must be a multiple of 8"},
      {"%y = conv(%x, %filter)", "filters given at run time is 5"},
  };
  for (const auto& [body, reason] : cases) {
    Subject conv(
        Cat("graph @g(%x: f32[1,16,10,4], %image: f32[1,3,5,5], %filter: f32[5,16,1,1]) { ", body,
            " return %y }"),
        At(Precision::kFp16, 90));
    conv.Check(conv.Inputs());
    EXPECT_THAT(conv.Launched(), HasSubstr("conv_mma"));
    EXPECT_THAT(conv.Refusals(), testing::ContainsRegex(Cat("conv_wgmma: .*", reason)));
  }
}

class FirstUse : public testing::Test {
 protected:
  FirstUse() { Use(kConv, 7); }

  void Damage(const char* from, const char* to) {
    Module& module = plan_.modules[plan_.steps.back().variants[0].launches[0].module];
    ASSERT_EQ(absl::StrReplaceAll({{from, to}}, &module.source), 1);
    Must(Must(Nvrtc::Find(90)).Compile(module, 90, true));
  }

  void Use(std::string_view text, int images, bool compile = true) {
    if (compile) plan_ = Must(Compile(ParseGraph(text), OnWgmma(text))).plan;
    inputs_ = RandomInputs(plan_.inputs, {{"n", images}, {"h", 7}});
    outputs_ = Must(AllocateOutputs(plan_, inputs_));
  }

  std::shared_ptr<const GpuExecutable> Load() {
    const auto warn = [this](const std::string& text) { warnings_.push_back(text); };
    return Must(GpuExecutable::Load(SimulatedGpu(90), plan_, {folder_.path(), warn}));
  }

  // The kernel that a fresh process would end up with.
  std::string Run() {
    const auto execution = Load()->Start({});
    for (int run = 0; run < 2; ++run) {
      if (const Status status = execution->RunOnHost(inputs_, outputs_); !status.ok())
        return ErrorOf(status);
    }
    return plan_.steps.back().variants[execution->choices().back().variant.value_or(0)].description;
  }

  Plan plan_;
  std::vector<Tensor> inputs_, outputs_;
  TemporaryFolder folder_;
  std::vector<std::string> warnings_;
};

TEST_F(FirstUse, AMismatchFallsBackWithOneWarningEvenOnInputsOfZero) {
  Damage(R"("h"(dx), "h"(dy))", R"("h"(dy), "h"(dx))");
  FillRandom(inputs_[0], 1, 0, 0);
  EXPECT_EQ(Run(), "conv_mma");
  EXPECT_EQ(Run(), "conv_mma");
  EXPECT_THAT(warnings_, ElementsAre(AllOf(HasSubstr("k0_conv_mma falls back from conv_wgmma"),
                                           HasSubstr("is off that of conv_mma")),
                                     HasSubstr("failed an earlier check")));
}

TEST_F(FirstUse, AResultThatIsNeverWrittenIsAMismatch) {
  Damage("exists[i] = image < images;", "exists[i] = image < images && pixel != 77;");
  EXPECT_EQ(Run(), "conv_mma");
}

TEST_F(FirstUse, NoEpilogueHidesAMismatch) {
  for (const char* epilogue : {"%k = constant 0.25 : f32[] %y = less(%0, %k)",
                               "%k = constant 1000 : f32[] %y = add(%0, %k)",
                               "%k = constant 16 : f32[] %1 = div(%0, %k) %y = round(%1)"}) {
    const std::string text =
        absl::StrReplaceAll(kConv, {{"f16", "f32"}, {"%y = relu(%0)", epilogue}});
    Use(text, 2);
    EXPECT_EQ(Run(), "conv_wgmma") << epilogue;
    Damage(R"("h"(dx), "h"(dy))", R"("h"(dy), "h"(dx))");
    EXPECT_EQ(Run(), "conv_mma") << epilogue;
  }
}

TEST_F(FirstUse, APassOnOneTileSaysNothingAboutMany) {
  Damage("first_pixel(index /", "first_pixel((index > 2 ? 2 : index) /");
  Use(kConv, 1, false);
  EXPECT_EQ(Run(), "conv_wgmma");
  Use(kConv, 9, false);
  EXPECT_EQ(Run(), "conv_mma");
}

TEST_F(FirstUse, AKernelThatFaultsCostsOneProcess) {
  Damage("exists[i] = image < images;", "exists[i] = true;");
  EXPECT_THAT(Run(), HasSubstr("CUDA_ERROR_ILLEGAL_ADDRESS"));
  EXPECT_EQ(Run(), "conv_mma");
}

TEST_F(FirstUse, IsNeverCheckedUnderCaptureAndOnlyOnceOnAMachine) {
  void* simulator = dlopen(FindCompanion("libdetfuse_sim.so").c_str(), RTLD_NOW);
  const auto call = [&]<class... Arguments>(const char* name, Arguments... arguments) {
    ASSERT_EQ(reinterpret_cast<int (*)(Arguments...)>(dlsym(simulator, name))(arguments...), 0)
        << name;
  };
  // Returns the variant that was captured.
  const auto capture = [&] {
    const auto loaded = Load();
    const Gpu& gpu = loaded->gpu();
    const Gpu::Scope scope(gpu);
    cu::Stream stream = nullptr;
    cu::Graph graph = nullptr;
    cu::GraphExec executable = nullptr;
    call("cuStreamCreate", &stream, 1);
    const auto execution = loaded->Start({.stream = stream});
    const std::vector<Tensor> x = Must(execution->Upload(inputs_)),
                              y = Must(execution->Upload(outputs_));
    call("cuStreamBeginCapture_v2", stream, 0);
    Must(execution->Run(x, y));
    call("cuStreamEndCapture", stream, &graph);
    call("cuGraphInstantiateWithFlags", &executable, graph, uint64_t{0});
    call("cuGraphLaunch", executable, stream);
    Must(gpu.Download(y[0], outputs_[0], stream));
    Must(gpu.Synchronize(stream));
    return execution->choices()[0].variant;
  };
  EXPECT_EQ(capture(), 1);
  EXPECT_THAT(std::exchange(warnings_, {}), ElementsAre(HasSubstr("once outside a capture")));
  const std::vector<float> captured = Elements(outputs_[0]);
  EXPECT_EQ(Run(), "conv_wgmma");
  EXPECT_THAT(Elements(outputs_[0]), testing::Pointwise(testing::FloatNear(1e-2), captured));
  EXPECT_EQ(capture(), 0);
  EXPECT_THAT(warnings_, IsEmpty());
}

}  // namespace
}  // namespace detfuse
