// Offsets at and past 2^31 elements. The tensors have addresses, but only their ends are touched.
#include <sys/mman.h>

#include "absl/strings/str_replace.h"
#include "codegen/cuda/nvrtc.h"
#include "compiler/compare.h"
#include "ops/interpreter.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

constexpr int64_t kEdge = int64_t{1} << 31, kLastBlocks = 3;

// Each op maps a pixel to a pixel, so the last can be checked alone.
constexpr const char* kPixelOps[] = {"tanh(%x)", "conv(%x, %w)", "conv(%x, %d) {groups=C}",
                                     "max_pool(%x) {kernel=[1,1]}"};

// The first is a prime, and the last three times one.
const Ints kShapes[] = {{1, 1, kEdge - 1, 1}, {2, 8, 1 << 14, 1 << 13}, {1, 3, 715827883, 1}};

class AtTheEdge : public testing::TestWithParam<std::tuple<const char*, int>> {
 protected:
  AtTheEdge() : shape_(kShapes[std::get<1>(GetParam()) + 1]), pixel_{1, shape_[1], 1, 1} {
    graph_ = ParseGraph(absl::StrReplaceAll(
        Cat("graph @g(%x: f16[n,C,h,w] channels_last) { %w = random 1 1 : f16[C,C,1,1]",
            "%d = random 2 1 : f16[C,1,1,1]  %y = ", std::get<0>(GetParam()),
            " : f16[n,C,h,w] channels_last  return %y }"),
        {{"C", Cat(shape_[1])}}));
    x_ = RandomInputs(graph_.InputPorts(), {{"n", 1}, {"h", 1}, {"w", 1}})[0];
  }

  Tensor Whole(std::byte* data) const {
    Tensor whole{DType::kF16, shape_,
                 Evaluate(DenseStrides(ToShape(shape_), Layout::kChannelsLast), {}), data};
    EXPECT_EQ(whole.size(), kEdge + std::get<1>(GetParam()));
    return whole;
  }
  Tensor LastPixel(const Tensor& whole) const {
    return {whole.dtype, pixel_, x_.strides, whole.data + (whole.size() - shape_[1]) * 2};
  }
  void ExpectRight(const Tensor& got) const {
    EXPECT_LE(Must(RelativeError(got, Must(Interpret(graph_, {x_})).outputs[0])), 1e-2);
  }

  Ints shape_, pixel_;
  Graph graph_;
  Tensor x_;
};

TEST_P(AtTheEdge, TheLastBlocksComputeTheLastPixel) {
  const auto gpu = SimulatedGpu();
  Plan plan = Must(Compile(graph_, {})).plan;
  const Tensor x = Must(gpu->AllocateLike(Whole(nullptr))),
               y = Must(gpu->AllocateLike(Whole(nullptr)));
  const BoundPlan bound = Must(Bind(plan, {x}, {y}));
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    for (Launch& launch : plan.steps[i].variants[*bound.choices[i].variant].launches) {
      const int64_t blocks = launch.blocks.Evaluate(bound.bindings);
      ASSERT_LT(blocks, kEdge);
      Module module = plan.modules[launch.module];
      absl::StrReplaceAll({{"blockIdx.x", Cat("(blockIdx.x + ", blocks - kLastBlocks, "u)")}},
                          &module.source);
      Must(Must(Nvrtc::Find(plan.arch)).Compile(module, plan.arch, false));
      launch.module = plan.modules.size();
      launch.blocks = kLastBlocks;
      plan.modules.push_back(module);
    }
  }
  const Tensor got = Must(Tensor::Allocate(DType::kF16, pixel_, Layout::kChannelsLast));
  Must(gpu->Upload(x_, LastPixel(x), nullptr));
  Must(Must(GpuExecutable::Load(gpu, plan))->Start({})->Run({x}, {y}));
  Must(gpu->Download(LastPixel(y), got, nullptr));
  Must(gpu->Synchronize(nullptr));
  ExpectRight(got);
}

TEST_P(AtTheEdge, TheLastItemsComputeTheLastPixel) {
  SKIP_WITHOUT_CPU("portable");
  constexpr int64_t kBytes = 2 * kEdge + 4096;
  const auto addresses = [] {
    void* pages = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    return HostMemory(static_cast<std::byte*>(pages),
                      [](std::byte* mapped) { munmap(mapped, kBytes); });
  };
  const HostMemory in = addresses(), out = addresses();
  const Tensor x = Whole(in.get()), y = Whole(out.get());
  CopyElements(x_, LastPixel(x));
  const auto linked = Must(CpuExecutable::Load(Must(Compile(graph_, OnCpu())).plan));
  BoundPlan bound = Must(Bind(linked->plan(), {x}, {y}));
  ASSERT_EQ(linked->plan().steps.size(), 1);
  bound.bindings[symbols::kConstants] = reinterpret_cast<int64_t>(linked->plan().constants.get());
  const int variant = *bound.choices[0].variant;
  auto linked_launch = linked->program().steps[0].variants[variant].begin();
  for (const Launch& launch : linked->plan().steps[0].variants[variant].launches) {
    const HostKernel kernel = linked_launch++->kernel;
    const HostMemory scratch =
        Must(AllocateHost(launch.scratch_bytes.Evaluate(bound.bindings) + kScratchHeaderBytes));
    const int64_t items = launch.blocks.Evaluate(bound.bindings);
    ASSERT_GT(items, 1000);
    for (int64_t item = items - kLastBlocks; item < items; ++item)
      kernel(Evaluate(launch.arguments, bound.bindings).data(), item, scratch.get());
  }
  ExpectRight(LastPixel(y));
}

INSTANTIATE_TEST_SUITE_P(Family, AtTheEdge,
                         testing::Combine(testing::ValuesIn(kPixelOps), testing::Values(-1, 0, 1)));

TEST(AnExtent, OfTwoToThe31IsRefusedByName) {
  const Plan plan =
      Must(Compile(ParseGraph("graph @g(%x: f16[n]) { %y = relu(%x) return %y }"), {})).plan;
  const auto error = [&](int64_t extent) {
    return ErrorOf(OutputShapes(plan, {{DType::kF16, {extent}, {1}}}));
  };
  EXPECT_EQ(error(kEdge - 1), "OK");
  for (const int64_t extent : {kEdge, kEdge + 1})
    EXPECT_THAT(error(extent),
                testing::AllOf(testing::HasSubstr("\"x\""), testing::HasSubstr("2147483647")));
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
  const Gpu& gpu = subject.on_gpu().gpu();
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
    const std::vector<Tensor> inputs = {x, Must(subject.execution().Upload({near[1]}))[0]};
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
