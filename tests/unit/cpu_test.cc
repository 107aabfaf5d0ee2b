// What is particular to the CPU: its fallbacks, its threads and its cache.
#include <cmath>
#include <ctime>

#include "ops/interpreter.h"
#include "runtime/cpu/thread_pool.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::Each;

class OnTheCpu : public testing::Test {
  void SetUp() override { SKIP_WITHOUT_CPU("portable"); }
};

constexpr char kFusedRoiAlign[] = "weigh_boxes + order_boxes + roi_align";

std::string Pooler(std::string_view layout, std::string_view attributes = "") {
  return Cat("graph @g(%map: f32[2,19,16,16] ", layout,
             ", %boxes: f32[rois,4], %batch: i64[rois]) {",
             "%0 = roi_align(%boxes, %batch, %map) {size=[3,4]", attributes,
             "} %y = tanh(%0) return %y }");
}

TEST_F(OnTheCpu, RoiAlignReadsEitherLayoutWithNoConversion) {
  for (const char* layout : {"", "channels_last"}) {
    for (const char* ratio : {", ratio=0", ", ratio=2", ", ratio=3, aligned=true",
                              ", mode=max_sample, aligned=true", ", mode=max_corner, ratio=2"}) {
      Subject roi(Pooler(layout, ratio), OnCpu());
      for (const int rois : {70, 0, 1}) {
        std::vector<Tensor> inputs = roi.Inputs({{"rois", rois}});
        inputs[0] = OffByOneElement(inputs[0]);
        if (rois > 0) std::swap(inputs[1].as<float>()[1], inputs[1].as<float>()[3]);
        roi.Check(inputs);
        EXPECT_EQ(roi.Launched(), rois == 0 ? "" : kFusedRoiAlign);
      }
    }
  }
}

TEST_F(OnTheCpu, RoiAlignIsHandWrittenForAStridedMapOrPositionSensitiveBins) {
  Subject roi(Pooler(""), OnCpu());
  std::vector<Tensor> inputs = roi.Inputs({{"rois", 5}});
  inputs[0] = Spread(inputs[0], 3, 2);
  roi.Check(inputs);
  EXPECT_EQ(roi.Launched(), "roi_align_handwritten + pointwise");
  EXPECT_EQ(roi.GuardFailures(), "stride 3 of input \"map\" is 2 but must be 1\n");

  Subject sensitive(R"(graph @g(%map: f32[2,8,16,16], %boxes: f32[3,4], %batch: i64[3]) {
    %y = roi_align(%boxes, %batch, %map) {size=[2,2], position_sensitive=true} return %y })",
                    OnCpu());
  EXPECT_EQ(sensitive.Refusals(), "roi_align: its bins read different channels");
}

TEST_F(OnTheCpu, AStridedMapTakesAFilterThatIsPackedForItsOwnKernel) {
  // With one filter, the lanes run along the row if that is contiguous, and else along the depth.
  Subject conv(R"(graph @g(%x: f32[1,4,1,2]) {
    %w = random 1 0.5 : f32[1,4,3,3]  %y = conv(%x, %w) {pads=[1,1,1,1]}  return %y })",
               OnCpu());
  const std::vector<Tensor> inputs = conv.Inputs();
  conv.Check(inputs);
  conv.Check({Spread(inputs[0], 3, 2)});
  EXPECT_EQ(conv.GuardFailures(), "stride 3 of input \"x\" is 2 but must be 1\n");
}

TEST_F(OnTheCpu, AnInfinityUnderAWeightOfZeroIsNan) {
  for (const char* mode : {", ratio=0", ", ratio=2", ", ratio=5", ", mode=max_sample"}) {
    Subject roi(Pooler("", mode), OnCpu());
    std::vector<Tensor> inputs = roi.Inputs({{"rois", 1}});
    inputs[1] = Floats({1, 4}, {0.5, 0.5, 12.5, 9.5});
    for (int i = 0; i < inputs[0].size(); i += 37) inputs[0].as<float>()[i] = INFINITY;
    roi.Check(inputs);
  }
}

TEST_F(OnTheCpu, InvalidAndEnormousBoxes) {
  for (const char* mode : {", mode=avg", ", mode=max_corner"}) {
    for (const bool fuse : {true, false}) {
      CompileOptions options = OnCpu();
      options.fuse = fuse;
      Subject roi(Pooler("", mode), options);
      std::vector<Tensor> inputs = roi.Inputs({{"rois", 6}});
      inputs[1] =
          Floats({6, 4}, {NAN,   0,     4,    4,    0,    0,    4,   4,   0,   0,   4,  4,
                          -3e38, -3e38, 3e38, 3e38, -1e6, -3e9, 2e6, 1e9, -40, -30, 50, 60});
      inputs[2] = Indices({0, -1, int64_t{1} << 32, 0, 1, 1});
      const std::vector<float> y = Elements(roi.Check(inputs)[0]);
      EXPECT_THAT(std::vector(y.begin(), y.begin() + y.size() / 2), Each(0));
      EXPECT_EQ(Must(roi.execution().InvalidBoxes()), 3);
    }
  }
}

TEST_F(OnTheCpu, ElementaryFunctionsAreAccurateAtEveryMagnitude) {
  std::vector<float> x = {0, -0.0f, INFINITY, -INFINITY, NAN, 88.7f, -87.3f};
  for (int i = -1490; i < 1280; i += 7)
    x.insert(x.end(), {std::exp2(i / 10.0f), -std::exp2(i / 200.0f)});
  for (const char* op : {"exp", "log", "log2", "tanh", "sigmoid"}) {
    const std::string text = Cat("graph @g(%x: f32[n]) { %y = ", op, "(%x) return %y }");
    const std::vector<Tensor> inputs = {Floats({std::ssize(x)}, x)};
    const std::vector<float> expected =
        Elements(Must(Interpret(ParseGraph(text), inputs)).outputs[0]);
    const std::vector<float> got = Elements(Subject(text, OnCpu()).Check(inputs)[0]);
    for (size_t i = 0; i < x.size(); ++i) {
      if (!std::isfinite(expected[i])) continue;  // `Check` has compared those.
      EXPECT_NEAR(got[i], expected[i], 6e-7 * std::abs(expected[i]) + 1e-38)
          << op << " of " << x[i];
    }
  }
}

TEST_F(OnTheCpu, TheCacheIsKeyedOnTheInstructionSet) {
  SKIP_WITHOUT_CPU("avx2");
  const TemporaryFolder folder;
  const auto compiled = [&](std::string_view isa) {
    CompileOptions options = OnCpu(isa);
    options.cache_dir = folder.path();
    return Must(Compile(ParseGraph("graph @g(%x: f32[9]) { %y = relu(%x) return %y }"), options))
        .build;
  };
  EXPECT_EQ(compiled("portable").cached, 0);
  EXPECT_EQ(compiled("avx2").cached, 0);
  EXPECT_EQ(compiled("portable").compiled, 0);
}

// Adds 1 to its item's count, if every count of the task before is complete.
void Count(const int64_t* arguments, int64_t item, std::byte*) {
  auto* counts = reinterpret_cast<int64_t*>(arguments[0]);
  const int64_t items = arguments[1], task = arguments[2];
  const auto once = [](int64_t count) { return count == 1; };
  counts[task * items + item] +=
      task == 0 || std::all_of(counts + (task - 1) * items, counts + task * items, once);
}

TEST(ThreadPool, DoesEachItemOnceAndTheTasksInOrder) {
  constexpr int kTasks = 20;
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    std::vector<std::array<std::byte, kScratchHeaderBytes>> memory(threads);
    std::vector<std::byte*> scratch(threads);
    for (int i = 0; i < threads; ++i) scratch[i] = memory[i].data();
    for (int items = 0; items < 40; ++items) {
      Ints counts(kTasks * items);
      std::vector<Task> tasks(kTasks);
      std::vector<Ints> arguments(kTasks);
      for (int task = 0; task < kTasks; ++task) {
        arguments[task] = {reinterpret_cast<int64_t>(counts.data()), items, task};
        tasks[task] = {Count, arguments[task].data(), items};
      }
      pool.Run(tasks, scratch);
      ASSERT_THAT(counts, Each(1));
    }
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20) << "its threads spin while it is idle";
  }
}

}  // namespace
}  // namespace detfuse
