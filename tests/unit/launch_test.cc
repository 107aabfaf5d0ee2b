// A plan as one CUDA graph, and the tuner, on a driver whose calls are watched.
#include "compiler/compare.h"
#include "compiler/tune.h"
#include "ops/interpreter.h"
#include "runtime/cuda/gpu.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Watched : public testing::Test {
 protected:
  Watched() {
    driver_ = real = SimulatorOrSkip();
    calls.clear();
    Watch<&Driver::cuLaunchKernel, 'k'>(driver_.cuLaunchKernel);
    Watch<&Driver::cuGraphInstantiateWithFlags, 'B'>(driver_.cuGraphInstantiateWithFlags);
    Watch<&Driver::cuGraphExecKernelNodeSetParams_v2, 'u'>(
        driver_.cuGraphExecKernelNodeSetParams_v2);
    Watch<&Driver::cuGraphLaunch, 'G'>(driver_.cuGraphLaunch);
  }

  template <auto kFunction, char kLetter, class... Arguments>
  static void Watch(cu::Result (*&slot)(Arguments...)) {
    slot = [](Arguments... arguments) { return calls += kLetter, (real.*kFunction)(arguments...); };
  }

  std::shared_ptr<const GpuExecutable> Load(const Graph& graph, const CompileOptions& options,
                                            const std::string& name = "") {
    GpuInfo info = Must(FindGpu(driver_, options.arch));
    if (!name.empty()) info.name = name;
    return Must(
        GpuExecutable::Load(Must(Gpu::Open(driver_, info)), Must(Compile(graph, options)).plan));
  }

  static inline Driver real;
  static inline std::string calls;
  Driver driver_;
};

TEST_F(Watched, APlanReplaysAsOneGraphThatIsUpdatedInPlace) {
  const Graph graph = ParseGraph(R"(graph @g(%x: f32[1,4,h,9], %z: f32[m]) {
    %0 = max_pool(%x) {kernel=[1,3]}  %y = max_pool(%0) {kernel=[1,2]}  %t = tanh(%z)
    return %y, %t })");
  const auto loaded = Load(graph, {});
  const Gpu& gpu = loaded->gpu();
  const auto execution = loaded->Start({});
  std::vector<Tensor> inputs, outputs, x, y;
  const auto resize = [&](int h, int m) {
    inputs = RandomInputs(loaded->plan().inputs, {{"h", h}, {"m", m}}, h);
    outputs = Must(AllocateOutputs(loaded->plan(), inputs));
    x = Must(execution->Upload(inputs));
    y = Must(execution->Upload(outputs));
  };
  const auto run = [&] {
    Must(execution->Run(x, y));
    const Results expected = Must(Interpret(graph, inputs));
    for (const int i : {0, 1}) {
      Must(gpu.Download(y[i], outputs[i], nullptr));
      Must(gpu.Synchronize(nullptr));
      EXPECT_LE(Must(RelativeError(outputs[i], expected.outputs[i])), 1e-6);
    }
    return std::exchange(calls, "");
  };
  resize(5, 8);
  EXPECT_EQ(run(), "BG");
  EXPECT_EQ(run(), "G");
  y[1] = Must(gpu.AllocateLike(outputs[1]));
  EXPECT_EQ(run(), "uG");
  resize(300, 24);
  EXPECT_EQ(run(), "uuuG");
  resize(3, 0);
  EXPECT_EQ(run(), "BG");
}

TEST(Branches, FollowOnlyWhatTheyRead) {
  // Sharing workspace would order the second branch after the first. `%a` is read from an output.
  Subject subject(R"(graph @g(%x: f32[1,4,9,9] channels_last) {
    %0 = max_pool(%x) {kernel=[1,2]}  %1 = max_pool(%0) {kernel=[1,2]}  %a = max_pool(%1) {kernel=[1,2]}
    %2 = max_pool(%x) {kernel=[2,1]}  %b = max_pool(%2) {kernel=[2,1]}
    %c = max_pool(%a) {kernel=[2,2]}
    return %a, %b, %c })",
                  [] {
                    CompileOptions options;
                    options.native_edges = true;
                    return options;
                  }());
  subject.Check(subject.Inputs());
  EXPECT_EQ(Join(subject.plan().steps, " ", [](const Step& step) { return Bracketed(step.after); }),
            "[] [0] [1] [] [3] [2]");
}

constexpr char kHead[] = R"(graph @g(%x: f16[1,64,9,9] channels_last) {
  %w = random 1 0.1 : f16[64,64,1,1]  %v = random 2 0.1 : f16[8,64,1,1]
  %0 = conv(%x, %w)  %1 = relu(%0)  %y = conv(%1, %v)
  return %y })";

TEST_F(Watched, TheFastestCandidatesAreKeptAndUsed) {
  const Graph graph = ParseGraph(kHead);
  CompileOptions options = At(Precision::kFp16, 90);
  options.all_candidates = true;
  // The clock makes each candidate seem faster than the one before, and then slower.
  static float milliseconds = 0, change = 0;
  driver_.cuEventElapsedTime = [](float* time, cu::Event, cu::Event) {
    return *time = milliseconds *= change, 0;
  };
  const auto loaded = Load(graph, options, "Scripted GPU");
  const std::vector<Step>& steps = loaded->plan().steps;
  const std::vector<Tensor> inputs = RandomInputs(loaded->plan().inputs, {});
  const TemporaryFolder folder;
  const Path path = folder.path() / "tuning.json";
  Must(SaveTuning(path, {0, "Another GPU", 90}, {{"shape", {"row-1", 2}}}));
  const auto tune = [&](float factor) {
    milliseconds = 1;
    change = factor;
    const TuneReport report =
        Must(Tune(*loaded, inputs, Must(AllocateOutputs(loaded->plan(), inputs))));
    Must(SaveTuning(path, loaded->gpu().info(), report.tuned));
    CompileOptions later = At(Precision::kFp16, 90);
    later.tuned = Must(Tuning::Read(path)).For("Scripted GPU", 90);
    return Join(Must(Compile(graph, later)).plan.steps, " ",
                [](const Step& step) { return step.variants[0].candidate; });
  };
  const auto last = [&](int step) {
    return std::ranges::find_if(steps[step].variants.rbegin(), steps[step].variants.rend(),
                                [](const Variant& variant) { return !variant.candidate.empty(); })
        ->candidate;
  };
  ASSERT_EQ(steps.size(), 3);
  EXPECT_EQ(tune(1.001), steps[1].variants[0].candidate) << "one chained kernel beats two";
  EXPECT_EQ(tune(0.999), last(1));
  EXPECT_EQ(Must(Tuning::Read(path)).For("Another GPU", 90).size(), 1);

  TunedChoices tuned = Must(Tuning::Read(path)).For("Scripted GPU", 90);
  tuned[steps[1].shape].microseconds = 1e6;
  options = At(Precision::kFp16, 90);
  options.tuned = tuned;
  Subject apart(kHead, options);
  if (apart.plan().arch != 90) return;
  apart.Check(apart.Inputs());
  EXPECT_EQ(apart.Candidates(), Cat(last(0), "; ", last(2)));
}

TEST_F(Watched, AWrongCandidateCannotWinAndTheSimulatorTimesNothing) {
  CompileOptions options = At(Precision::kFp16, 90);
  options.all_candidates = true;
  Plan plan = Must(Compile(ParseGraph(kHead), options)).plan;
  Variant& wrong = plan.steps[0].variants[0];
  wrong.launches[0].descriptors[0].tensor.shape[0] = 56;  // It misses eight channels.
  const std::vector<Tensor> x = RandomInputs(plan.inputs, {}), y = Must(AllocateOutputs(plan, x));
  const TuneReport simulated = Must(Tune(*Must(GpuExecutable::Load(SimulatedGpu(90), plan)), x, y));
  EXPECT_THAT(simulated.failures, ElementsAre(HasSubstr(wrong.candidate + ": its result is off")));
  EXPECT_TRUE(simulated.tuned.empty());

  driver_.cuEventElapsedTime = [](float* time, cu::Event, cu::Event) { return *time = 1, 0; };
  GpuInfo info = Must(FindGpu(driver_, 90));
  info.name = "Scripted GPU";
  const TuneReport timed =
      Must(Tune(*Must(GpuExecutable::Load(Must(Gpu::Open(driver_, info)), plan)), x, y));
  EXPECT_EQ(timed.tuned.at(plan.steps[0].shape).kernel, plan.steps[0].variants[1].candidate);
}

}  // namespace
}  // namespace detfuse
