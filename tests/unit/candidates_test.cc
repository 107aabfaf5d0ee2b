// Each kind of candidate, held to the interpreter at sizes where its tiles and steps end.
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "codegen/cuda/nvrtc.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using enum Precision;
using testing::HasSubstr;

// A conv, a bias and tanh.
std::string Conv(const Ints& map, const Ints& filter, std::string_view attributes = "",
                 std::string_view op = "conv") {
  return Cat("graph @g(%x: f32", Bracketed(map), ") { %w = random 1 0.1 : f32", Bracketed(filter),
             " %b = random 2 0.5 : f32[", filter[0], "] %c = ", op, "(%x, %w) {", attributes,
             "} %0 = bias_add(%c, %b) %y = tanh(%0) return %y }");
}

// `first` gives `%c`, of `channels` channels.
std::string Chain(std::string_view inputs, std::string_view first, int channels, int filters,
                  std::string_view last = "%y = tanh(%d) return %y") {
  return Cat("graph @g(", inputs, ") { ", first, " %b = random 2 0.5 : f32[", channels,
             "] %v = random 3 0.1 : f32[", filters, ",", channels,
             ",1,1] %0 = bias_add(%c, %b) %m = hard_swish(%0) %d = conv(%m, %v) ", last, " }");
}

std::string Wide(int filters) {
  return Cat("%w = random 1 0.1 : f32[", filters, ",64,3,3] %c = conv(%x, %w) {pads=[1,1,1,1]}");
}

struct Forced {
  std::string name, candidate, text;
  Precision precision = kFp16;
  Bindings sizes = {};
};

// The GPU kit reads this from the list of tests.
void PrintTo(const Forced& entry, std::ostream* out) { *out << entry.candidate; }

std::vector<Forced> AllForced() {
  const std::string same = "pads=[1,1,1,1]", map = "%x: f32[3,64,13,15]";
  const std::string deep = Conv({2, 256, 5, 7}, {44, 256, 3, 3}, same);
  return {
      {"WidestTile", "wgmma-128x256", Conv({3, 64, 13, 15}, {250, 64, 3, 3}, same)},
      {"WidestTileInTurns", "wgmma-64x256-turns", Conv({3, 128, 13, 15}, {512, 128, 1, 1})},
      {"TallestTile", "wgmma-256x128", Conv({3, 64, 21, 20}, {128, 64, 1, 3}), kBf16},
      {"TallTileInTurns", "wgmma-128x96-turns", Conv({5, 120, 13, 15}, {91, 120, 2, 1})},
      {"AcrossRois", "wgmma-64x64-turns", Conv({23, 64, 7, 7}, {64, 64, 3, 3}, same)},
      {"HalfRows", "wgmma-128x32", Conv({2, 24, 19, 14}, {3, 24, 3, 3}, same)},
      {"HeightAndWidthDiffer", "wgmma-64x32-turns",
       Conv({3, 72, 17, 22}, {12, 72, 2, 3}, "strides=[1,3], dilations=[3,2], pads=[0,4,2,1]")},
      {"StridesSkipTheEnd", "wgmma-128x32", Conv({9, 16, 12, 11}, {8, 16, 1, 2}, "strides=[8,2]")},
      {"Transposed", "wgmma-128x64",
       Conv({7, 64, 5, 6}, {40, 64, 2, 3}, "strides=[2,3]", "conv_transpose")},
      {"SplitOnWarpgroups", "wgmma-64x64-turns-split6", deep},
      {"SplitOnWarps", "mma-64x64-split16", deep},
      {"SplitInFp32", "fma-64x32-split3", deep, kFp32},
      {"LargeWarpTile", "mma-128x128", Conv({3, 40, 9, 8}, {200, 40, 3, 2}, same)},
      {"Chain", "chain-128x256", Chain(map, Wide(256), 256, 15)},
      {"ChainOfOddWidths", "chain-128x96-turns", Chain(map, Wide(75), 75, 91), kBf16},
      {"ChainWithAResidual", "chain-128x128",
       Chain(map + ", %r: f32[3,512,13,15]", Wide(128), 128, 512, "%y = add(%d, %r) return %y")},
      {"ChainThatKeepsItsMap", "chain-64x32-turns",
       Chain(map, Wide(24), 24, 72, "%y = tanh(%d) return %y, %m")},
      {"ChainThatReadsAMapBetween", "chain-128x64",
       Chain(map + ", %r: f32[3,64,13,15]",
             "%w = random 1 0.1 : f32[64,64,1,1] %k = conv(%x, %w) %c = add(%k, %r)", 64, 20)},
      {"ChainThatReadsAShiftBetween", "chain-64x64-turns",
       Chain(map + ", %r: f32[3,64,1,1]",
             "%w = random 1 0.1 : f32[64,64,1,1] %k = conv(%x, %w) %c = add(%k, %r)", 64, 20)},
      {"ChainAfterATransposedConv",
       "chain-64x64-turns",
       Chain("%x: f32[rois,64,7,7]",
             "%w = random 1 0.1 : f32[64,64,2,2] %c = conv_transpose(%x, %w) {strides=[2,2]}", 64,
             9),
       kFp16,
       {{"rois", 5}}},
      {"DepthwiseRows", "row-4", Conv({2, 20, 7, 9}, {20, 1, 3, 5}, "groups=20, pads=[1,2,1,2]")},
      {"DepthwiseRowsWithStrides", "row-2",
       Conv({1, 16, 9, 14}, {16, 1, 3, 3},
            "groups=16, strides=[1,2], dilations=[2,3], pads=[1,3,0,2]")},
  };
}

CompileOptions Native(Precision precision) {
  CompileOptions options = At(precision, 90);
  options.native_edges = true;
  return options;
}

bool NeedsHopper(const Forced& entry) {
  return entry.candidate.starts_with("wgmma") || entry.candidate.starts_with("chain");
}

class Named : public testing::TestWithParam<Forced> {};

TEST_P(Named, MatchesTheInterpreter) {
  const Forced& entry = GetParam();
  if (NeedsHopper(entry)) SKIP_WITHOUT_HOPPER();
  for (const CompileOptions& options : {At(entry.precision, 90), Native(entry.precision)}) {
    Subject subject(entry.text, Forcing(entry.text, options, entry.candidate));
    subject.Check(subject.Inputs(entry.sizes));
    EXPECT_EQ(subject.Candidates(), entry.candidate)
        << subject.GuardFailures() << subject.Refusals();
    ExpectCleanCompilation(subject.plan());
  }
}

INSTANTIATE_TEST_SUITE_P(Candidate, Named, testing::ValuesIn(AllForced()),
                         [](const auto& info) { return info.param.name; });

TEST(SplitK, GivesTheSameBitsEveryTime) {
  const std::string text = Conv({1, 512, 4, 4}, {32, 512, 1, 1});
  Subject conv(text, Forcing(text, At(kFp16), "mma-64x32-split4"));
  const std::vector<Tensor> inputs = conv.Inputs();
  EXPECT_EQ(Elements(conv.Check(inputs)[0]), Elements(conv.Check(inputs)[0]));
  EXPECT_EQ(conv.Launched(), "layout; conv_mma + split_sum");
}

// "candidate; candidate" for a plan that is not run.
std::string Chosen(const std::string& text, CompileOptions options) {
  options.source_only = true;
  return Join(Must(Compile(ParseGraph(text), options)).plan.steps, "; ",
              [](const Step& step) { return step.variants[0].candidate; });
}

TEST(CostModel, FollowsTheShapeAndTheRules) {
  const std::string large = Conv({1, 256, 100, 168}, {256, 256, 3, 3}, "pads=[1,1,1,1]");
  const std::string small = Conv({1, 2048, 7, 7}, {256, 2048, 1, 1});
  const std::string head = Chain("%x: f32[1,64,200,336]", Wide(256), 256, 12);
  const auto without = [](const char* rule) {
    CompileOptions options = Native(kFp16);
    options.disable = {rule};
    return options;
  };
  CompileOptions portable = Native(kFp16);
  portable.portable = true;
  EXPECT_EQ(Chosen(large, Native(kFp16)), "wgmma-128x256");
  EXPECT_EQ(Chosen(large, portable), "mma-128x128");
  EXPECT_EQ(Chosen(large, without("conv_wgmma")), "mma-128x128");
  EXPECT_THAT(Chosen(small, Native(kFp16)), HasSubstr("split"));
  EXPECT_THAT(Chosen(small, without("split-k")), Not(HasSubstr("split")));
  EXPECT_THAT(Chosen(head, Native(kFp16)), HasSubstr("chain"));
  EXPECT_THAT(Chosen(head, without("chain")), Not(HasSubstr("chain")));
  EXPECT_EQ(Chosen(Conv({8, 96, 112, 112}, {96, 1, 3, 3}, "groups=96"), Native(kFp16)), "row-4");
  EXPECT_EQ(Chosen(Conv({1, 96, 7, 7}, {96, 1, 3, 3}, "groups=96"), Native(kFp16)), "row-1");
}

TEST(Chain, IsRefusedWhereTheSecondConvNeedsMoreThanItsOwnPixel) {
  const std::string map = "%x: f32[1,64,9,9]";
  for (const std::string& text : {
           Chain(map, Wide(32), 32, 32, "%y = add(%d, %m) return %y"),
           Chain(map, Wide(264), 264, 8),
           Cat("graph @g(", map, ") { ", Wide(32),
               " %v = random 2 0.1 : f32[8,32,1,1] %y = conv(%c, %v) {strides=[2,1]} return %y }"),
       }) {
    CompileOptions options = Native(kFp16);
    options.all_candidates = true;
    EXPECT_THAT(Chosen(text, options), Not(HasSubstr("chain"))) << text;
  }
}

std::string PtxOf(const std::string& text, const std::string& candidate) {
  CompileOptions options = Forcing(text, Native(kFp16), candidate);
  options.source_only = true;
  Plan plan = Must(Compile(ParseGraph(text), options)).plan;
  const Variant& variant = plan.steps[0].variants[0];
  EXPECT_EQ(variant.candidate, candidate);
  Module& module = plan.modules[variant.launches[0].module];
  Must(Must(Nvrtc::Find(90)).Compile(module, 90, true));
  return module.assembly;
}

int Count(const std::string& text, const char* word) {
  const std::vector<std::string> pieces = absl::StrSplit(text, word);
  return static_cast<int>(pieces.size()) - 1;
}

// ptxas makes MEMBAR.ALL.GPU of any fence that is not for mbarriers or for shared memory alone.
TEST(Instructions, WarpgroupsNeverWaitForGlobalMemory) {
  const std::string conv = Conv({3, 64, 13, 15}, {256, 64, 3, 3});
  const std::string chain = Chain("%x: f32[3,64,13,15]", Wide(256), 256, 15);
  for (const std::string candidate : {"wgmma-128x256", "wgmma-64x256-turns", "chain-128x256"}) {
    const std::string ptx = PtxOf(candidate.starts_with("chain") ? chain : conv, candidate);
    EXPECT_EQ(Count(ptx, "fence.mbarrier_init"), 1) << candidate;
    EXPECT_EQ(Count(ptx, "fence."), 1 + Count(ptx, "wgmma.fence.")) << candidate;
    EXPECT_EQ(Count(ptx, "membar"), 0) << candidate;
  }
}

TEST(Instructions, AChainRoundsTheMapBetweenItsConvsOnce) {
  const std::string text =
      Cat("graph @g(%x: f32[3,64,13,15]) { ", Wide(256),
          " %v = random 3 0.1 : f32[16,256,1,1] %m = relu(%c) ", "%y = conv(%m, %v) return %y }");
  EXPECT_EQ(Count(PtxOf(text, "chain-128x256"), "cvt.f32.f16"), 0);
}

TEST(Instructions, TheLoopOverTheDepthIsNeverUnrolled) {
  const auto products = [](int channels) {
    return Count(PtxOf(Conv({1, channels, 9, 9}, {32, channels, 1, 1}), "mma-64x32"), "mma.sync");
  };
  EXPECT_GT(products(128), 0);
  EXPECT_EQ(products(768), products(128));
}

struct Traffic {
  int64_t requests = 0, cost = 0, least = 0;
};

// What the simulator counts in one run, by "kernel space direction".
std::map<std::string, Traffic> CountTraffic(
    const std::string& text, const CompileOptions& options,
    const std::function<void(std::vector<Tensor>&)>& edit = {}) {
  const Plan plan = Must(Compile(ParseGraph(text), options)).plan;
  std::vector<Tensor> inputs = RandomInputs(plan.inputs, {{"rois", 5}});
  if (edit) edit(inputs);
  const TemporaryFolder folder;
  const Path path = folder.path() / "traffic";
  setenv("DETFUSE_SIM_TRAFFIC", path.c_str(), 1);
  const absl::Cleanup restore = [] { unsetenv("DETFUSE_SIM_TRAFFIC"); };
  Must(Must(GpuExecutable::Load(SimulatedGpu(options.arch), plan))
           ->Start({})
           ->RunOnHost(inputs, Must(AllocateOutputs(plan, inputs))));
  std::map<std::string, Traffic> all;
  std::ifstream file(path);
  std::string kernel, line, space, direction;
  for (Traffic one;
       file >> kernel >> line >> space >> direction >> one.requests >> one.cost >> one.least;) {
    Traffic& sum = all[Cat(kernel, " ", space, " ", direction)];
    sum = {sum.requests + one.requests, sum.cost + one.cost, sum.least + one.least};
  }
  return all;
}

TEST(Traffic, NoConvHasABankConflict) {
  const auto check = [](const std::string& text, Precision precision, const std::string& name) {
    const CompileOptions options = Forcing(text, Native(precision), name);
    ASSERT_THAT(Chosen(text, options), testing::EndsWith(name));
    auto traffic = CountTraffic(text, options);
    for (const char* direction : {" shared read", " shared write"}) {
      const Traffic counts =
          traffic[Cat(precision == kFp32 ? "conv_tiled" : "conv_mma", direction)];
      EXPECT_GT(counts.requests, 0) << name;
      EXPECT_EQ(counts.cost, counts.least) << name << direction;
    }
  };
  const std::string wide = Conv({1, 32, 12, 12}, {128, 32, 3, 3});
  for (const char* tile : {"128x128", "128x64", "64x128", "64x64", "64x32"})
    check(wide, kFp16, Cat("mma-", tile));
  check(Conv({1, 32, 12, 12}, {24, 32, 1, 1}), kFp16, "mma-128x32");
  check(Conv({1, 3, 20, 20}, {16, 3, 3, 3}), kFp16, "mma-128x16");
  check(wide, kTf32, "mma-128x64");
  check(wide, kFp32, "fma-128x64");
}

TEST(Traffic, WarpgroupsStoreWholeSectorsAndLeaveSharedMemoryToTheHardware) {
  const std::string text = Conv({1, 64, 12, 12}, {128, 64, 3, 3});
  auto traffic = CountTraffic(text, Forcing(text, Native(kFp16), "wgmma-128x128"));
  const Traffic stores = traffic["conv_wgmma global write"];
  EXPECT_EQ(stores.cost * 32, 2 * (10 * 10 * 128 * 2)) << "once in its check, and once in the run";
  EXPECT_EQ(
      traffic["conv_wgmma shared read"].requests + traffic["conv_wgmma shared write"].requests, 0);
}

TEST(Traffic, ThePoolerLoadsWholeSectorsAndEachPixelOnceForABin) {
  const auto loads = [](std::string_view ratio, const std::vector<float>& box) {
    const std::string text =
        Cat("graph @g(%x: f32[1,256,32,32], %boxes: f32[1,4]) { %batch = constant [0] : i64[1] "
            "%y = roi_align(%boxes, %batch, %x) {size=[7,7], ratio=",
            ratio, "} return %y }");
    const Traffic counts = CountTraffic(text, Native(kFp16), [&](std::vector<Tensor>& inputs) {
      inputs[1] = Floats({1, 4}, box);
    })["roi_align global read"];
    EXPECT_EQ(counts.cost, counts.least);
    // A pixel is one request of 16 sectors. The other requests are for the box, and take one.
    return (counts.cost - counts.requests) / 15 / 49;
  };
  EXPECT_EQ(loads("2", {1, 1, 8, 8}), 2 * 2);
  EXPECT_EQ(loads("2", {1, 1, 15, 15}), 3 * 3);
  EXPECT_EQ(loads("0", {1, 1, 29, 29}), 5 * 5);
}

TEST(Pooler, AHundredBoxesFillEveryMultiprocessorOfAnH100) {
  for (const char* bins : {"[7,7]", "[14,14]"}) {
    const std::string text =
        Cat("graph @g(%x: f32[1,256,32,32], %boxes: f32[100,4], %batch: i64[100]) { ",
            "%y = roi_align(%boxes, %batch, %x) {ratio=2, size=", bins, "} return %y }");
    const Plan plan = Must(Compile(ParseGraph(text), Native(kFp16))).plan;
    const Launch& launch = plan.steps[0].variants[0].launches[0];
    const int registers = ReadResources(plan.modules[launch.module].log).registers;
    EXPECT_LE(registers, 64);
    EXPECT_GE(launch.blocks.Evaluate({}),
              132 * (std::min(2048, 65536 / registers) / launch.threads));
  }
}

}  // namespace
}  // namespace detfuse
