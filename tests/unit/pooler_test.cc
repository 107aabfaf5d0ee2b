// The GPU's fused RoIAlign: each way in which it shares out bins, and what a bin costs.
#include <cmath>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "codegen/cuda/nvrtc.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using enum Precision;

constexpr char kPlanar[] = "", kChannelsLast[] = " channels_last";

// The map is channels-last, and the result has the layout given.
std::string Pooler(std::string_view type, int channels, const Ints& bins, std::string_view layout,
                   std::string_view attributes = "ratio=2", int side = 16) {
  return Cat("graph @g(%x: ", type, "[2,", channels, ",", side, ",", side,
             "] channels_last, %boxes: f32[rois,4], %batch: i64[rois]) { ",
             "%y = roi_align(%boxes, %batch, %x) {size=", Bracketed(bins), ", ", attributes,
             "} : ", type, "[rois,", channels, ",", bins[0], ",", bins[1], "]", layout,
             " return %y }");
}

struct PoolerCase {
  std::string name, text;
  std::vector<int64_t> counts = {5};  // Of boxes.
};

class Poolers : public testing::TestWithParam<std::tuple<PoolerCase, int>> {};

TEST_P(Poolers, MatchTheInterpreter) {
  const auto& [entry, arch] = GetParam();
  if (OnHardware() && arch != 80) GTEST_SKIP() << "a real GPU has one architecture";
  Subject subject(entry.text, At(kFp32, arch));
  for (const int64_t count : entry.counts) {
    subject.Check(subject.Inputs({{"rois", count}}));
    EXPECT_EQ(subject.Launched(), "roi_align");
  }
}

INSTANTIATE_TEST_SUITE_P(
    All, Poolers,
    testing::Combine(
        testing::Values(
            PoolerCase{"AWarpToABin", Pooler("f16", 256, {3, 7}, kChannelsLast, "ratio=2")},
            PoolerCase{"WideBins", Pooler("f32", 128, {2, 2}, kChannelsLast, "aligned=true")},
            PoolerCase{"Exchange", Pooler("f16", 512, {2, 7}, kPlanar, "ratio=2, aligned=true")},
            PoolerCase{"ExchangeOfEvenColumns", Pooler("f32", 128, {2, 4}, kPlanar, "ratio=3")},
            // Blocks of 1, 2, 4 and 7 rows.
            PoolerCase{"ManyBoxes", Pooler("f16", 8, {7, 2}, kPlanar), {292, 293, 700, 1025}},
            PoolerCase{"MoreRowsThanFit", Pooler("f32", 2, {19, 1}, kPlanar, "ratio=0"), {1025}}),
        testing::Values(75, 80, 89, 90, 120)),
    [](const auto& info) {
      return Cat(std::get<0>(info.param).name, "_sm", std::get<1>(info.param));
    });

TEST(Pooler, ListsABoxsTapsOnceWhereThereAreEnoughBoxes) {
  const Plan plan = Must(Compile(ParseGraph(Pooler("f16", 8, {7, 7}, kPlanar)), {})).plan;
  const Dim& blocks = plan.steps[0].variants[0].launches[0].blocks;
  for (const auto& [boxes, each] : {std::pair{0, 7}, {100, 7}, {300, 4}, {1000, 2}, {2000, 1}})
    EXPECT_EQ(blocks.Evaluate({{"rois", boxes}}), boxes * each);
  EXPECT_EQ(blocks.Most({}, {{"rois", {0, 1000}}}), 2048) << "with only a bound on a count";
}

TEST(Pooler, CountsEachInvalidBoxOnceAndPoolsItToZero) {
  for (const char* mode : {"ratio=2", "ratio=0", "mode=max_sample", "ratio=1, mode=max_corner"}) {
    Subject subject(Pooler("f32", 128, {3, 3}, kPlanar, mode));
    std::vector<Tensor> inputs = subject.Inputs({{"rois", 4}});
    inputs[1] = Floats({4, 4}, {1, 1, 9, NAN, -INFINITY, 1, 9, 9, 1, 1, 9, 9, 1, 1, 9, 9});
    inputs[2] = Indices({0, 1, 2, -1});
    EXPECT_THAT(Elements(subject.Check(inputs)[0]), testing::Each(0)) << mode;
  }
}

// Every combination of extreme numbers, for boxes of this length.
Tensor ExtremeBoxes(int64_t length) {
  const std::vector<float> numbers = {5, -3e38, 3e38, 4e3, 3e9};
  std::vector<float> boxes;
  ForEachIndex(Ints(4, numbers.size()), [&](const Ints& picks) {
    for (const int64_t pick : picks) boxes.push_back(numbers[pick]);
    const float angles[] = {0, 0.8, 1.5707964, -2.5, 3e38, NAN, INFINITY};
    if (length == 5) boxes.push_back(angles[boxes.size() % std::size(angles)]);
  });
  return Floats({std::ssize(boxes) / length, length}, boxes);
}

TEST(Pooler, NoRotatedBoxOrRoiPoolLeavesItsMapOrTakesLong) {
  std::vector<CompileOptions> targets = {At(kFp32)};
  if (cpu::FindLlvm().ok()) targets.push_back(OnCpu());
  for (const std::string how : {"rotated=true", "rotated=true, aligned=true, ratio=3",
                                "roi_pool=torchvision", "roi_pool=mmcv"}) {
    const Tensor boxes = ExtremeBoxes(how.starts_with("rotated") ? 5 : 4);
    const std::string text =
        Cat("graph @g(%x: f32[2,2,h,13], %boxes: f32", Bracketed(boxes.shape), ", %batch: i64[",
            boxes.shape[0], "]) { %y = roi_align(%boxes, %batch, %x) {size=[2,3], scale=2, ", how,
            "} return %y }");
    for (CompileOptions options : targets) {
      for (const bool fuse : {true, false}) {
        SCOPED_TRACE(Cat(how, options.cpu ? " on the CPU" : "", fuse ? "" : ", unfused"));
        options.fuse = fuse;
        Subject subject(text, options);
        for (const int height : {12, 0}) {
          std::vector<Tensor> inputs = subject.Inputs({{"h", height}});
          inputs[1] = boxes;
          subject.Check(inputs);
        }
      }
    }
  }
}

// Runs on the simulator, with `variable` naming a file, which it returns.
std::ifstream Observe(const Plan& plan, const std::vector<Tensor>& inputs, const char* variable) {
  const TemporaryFolder folder;
  const Path path = folder.path() / "counts";
  setenv(variable, path.c_str(), 1);
  const absl::Cleanup restore = [&] { unsetenv(variable); };
  Must(Must(GpuExecutable::Load(SimulatedGpu(plan.arch), plan))
           ->Start({})
           ->RunOnHost(inputs, Must(AllocateOutputs(plan, inputs))));
  return std::ifstream(path);
}

// A pyramid gives a box the map on which its sides are 14 to 28 pixels. A bin then has 12
// pixels, and the instructions of PTX that load and add them are about 330 of these.
TEST(Pooler, ABinTakesFewInstructions) {
  constexpr int kBoxes = 8;
  std::vector<float> corners;
  for (int i = 0; i < kBoxes; ++i) {
    const float start = 0.3f * static_cast<float>(i), grown = 2 * static_cast<float>(i);
    corners.insert(corners.end(), {start, 1, start + 14 + grown, 29 - grown});
  }
  for (const auto& [layout, ceiling] : {std::pair{kChannelsLast, 510}, {kPlanar, 540}}) {
    const std::string text = Pooler("f16", 256, {7, 7}, layout, "ratio=2", 32);
    const Plan plan = Must(Compile(ParseGraph(text), At(kFp32, 90))).plan;
    std::vector<Tensor> inputs = RandomInputs(plan.inputs, {{"rois", kBoxes}});
    inputs[1] = Floats({kBoxes, 4}, corners);
    std::string kernel;
    int64_t instructions = 0;
    Observe(plan, inputs, "DETFUSE_SIM_WORK") >> kernel >> instructions;
    EXPECT_EQ(kernel, "roi_align");
    EXPECT_LE(instructions / kBoxes / 49, ceiling) << layout;
    const Launch& launch = plan.steps[0].variants[0].launches[0];
    EXPECT_THAT(plan.modules[launch.module].log, testing::HasSubstr(" 0 bytes spill stores"));
  }
}

TEST(Pooler, AnExchangeHasNoBankConflict) {
  const Plan plan = Must(Compile(ParseGraph(Pooler("f16", 256, {1, 7}, kPlanar)), {})).plan;
  std::ifstream file =
      Observe(plan, RandomInputs(plan.inputs, {{"rois", 1}}), "DETFUSE_SIM_TRAFFIC");
  std::string kernel, line, space, direction;
  int lines = 0;
  for (int64_t requests = 0, cost = 0, least = 0;
       file >> kernel >> line >> space >> direction >> requests >> cost >> least;) {
    if (space != "shared" || least != requests * 4) continue;  // 16 bytes for every thread.
    EXPECT_EQ(cost, least) << "PTX line " << line;
    ++lines;
  }
  EXPECT_GE(lines, 4);
}

TEST(Pooler, TheSimulatorReportsEitherMissingBarrierOfAnExchange) {
  for (const char* comment : {"The last exchange has been read.", "This one has been written."}) {
    Plan plan = Must(Compile(ParseGraph(Pooler("f16", 512, {1, 7}, kPlanar)), {})).plan;
    Module& module = plan.modules[plan.steps[0].variants[0].launches[0].module];
    ASSERT_EQ(absl::StrReplaceAll({{Cat("__syncthreads();  // ", comment), ""}}, &module.source),
              1);
    Must(Must(Nvrtc::Find(plan.arch)).Compile(module, plan.arch, false));
    const std::vector<Tensor> inputs = RandomInputs(plan.inputs, {{"rois", 3}});
    EXPECT_THAT(ErrorOf(Must(GpuExecutable::Load(SimulatedGpu(plan.arch), plan))
                            ->Start({})
                            ->RunOnHost(inputs, Must(AllocateOutputs(plan, inputs)))),
                testing::HasSubstr("race"));
  }
}

}  // namespace
}  // namespace detfuse
