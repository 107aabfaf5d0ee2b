// What the CPU's runtime works out once, and keeps from run to run.
#include <random>

#include "runtime/cpu/linker.h"
#include "runtime/cpu/program.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::HasSubstr;

class HostProgramTest : public testing::Test {
  void SetUp() override { SKIP_WITHOUT_CPU("portable"); }
};

TEST(DimProgram, GivesWhatEvaluationDoesInEveryRound) {
  std::mt19937 random(1);
  Shape dims = {Dim::Symbol("a"), Dim::Symbol("b"), Dim::Symbol("c"), -3, 7};
  while (dims.size() < 300) {
    const Dim a = dims[random() % dims.size()], b = dims[random() % dims.size()];
    const Shape made = {a + b,     a - b * 5,       a * b,
                        a / 3,     Quotient(a, b),  Min(a, b),
                        Max(a, b), Broadcast(a, b), Scale(a, 0.3f, false)};
    if (const Dim& dim = made[random() % made.size()]; dim.Complexity() < 20) dims.push_back(dim);
  }
  DimProgram program;
  const DimProgram::Cell b = program.Symbol("b", 1), c = program.Symbol("c", 2);
  const DimProgram::Cell first = program.AddList(dims);
  Bindings bindings = {{"a", 11}, {"unused", 1}};
  Ints cells = program.Start(bindings);
  program.Run(0, cells);
  for (const int64_t early : {0, 1, 40}) {
    bindings["b"] = cells[b] = early;
    program.Run(1, cells);
    for (const int64_t late : Ints{0, 5, int64_t{1} << 40}) {
      bindings["c"] = cells[c] = late;
      program.Run(2, cells);
      EXPECT_EQ(Ints(&cells[first], &cells[first] + dims.size()), Evaluate(dims, bindings));
    }
  }
}

TEST(PackWorkspace, BuffersThatLiveTogetherLieApart) {
  std::mt19937 random(2);
  for (const int count : {0, 1, 30, 400}) {
    Plan plan;
    BoundPlan bound;
    std::vector<Lifetime> lifetimes;
    for (int i = 0; i < count; ++i) {
      plan.buffers.push_back({.slot = i % 8});
      bound.buffer_bytes.push_back(random() % (1 << random() % 20));
      lifetimes.push_back({i, i + static_cast<int>(random() % 8)});
    }
    const auto [offsets, bytes] = PackWorkspace(plan, lifetimes, bound);
    EXPECT_LE(bytes, LayOutWorkspace(plan, bound).bytes - (count >= 30));
    const auto end = [&, &at = offsets](int i) { return at[i] + bound.buffer_bytes[i]; };
    for (int i = 0; i < count; ++i) {
      EXPECT_TRUE(offsets[i] % kBufferAlignment == 0 && end(i) <= bytes) << i;
      for (int j = i + 1; j < count && j <= lifetimes[i].last; ++j)
        EXPECT_GE(std::max(offsets[i], offsets[j]), std::min(end(i), end(j))) << i << " " << j;
    }
  }
}

TEST_F(HostProgramTest, EachCallHasItsOwnAddressesStridesAndCounts) {
  Subject subject(R"(graph @g(%x: f32[n,8], %scores: f32[n]) {
    %zero = constant 0 : f32[]
    %positive = less(%zero, %scores)
    %rows = nonzero(%positive) {count=k}
    %column = reshape(%rows) {shape=[k,1]}
    %kept = gather(%x, %column) {axis=0}
    %y = softmax(%kept) {axes=[1]}
    return %y })",
                  OnCpu());
  const Tensor x = subject.Inputs({{"n", 3}})[0], all = Floats({3}, {1, 1, 1});
  subject.Check({x, all});
  const std::string launched = subject.Launched();
  EXPECT_EQ(subject.Check({x, Floats({3}, {0, 0, 0})})[0].shape, (Ints{0, 8}));
  EXPECT_NE(subject.Launched(), launched);
  EXPECT_EQ(subject.Check({x, Floats({3}, {0, 1, 1})})[0].shape, (Ints{2, 8}));
  EXPECT_EQ(subject.Launched(), launched);
  subject.Check({Spread(x, 1, 2), all});
  subject.Check(subject.Inputs({{"n", 20}}));
  subject.Check({x, all});

  // A call that is like the last is still refused for its addresses.
  Execution& execution = subject.execution();
  const std::vector<Tensor> outputs = Must(AllocateOutputs(subject.plan(), {x, all}));
  for (std::byte* bad : {static_cast<std::byte*>(nullptr), x.data + 1}) {
    Must(execution.Run({x, all}, outputs));
    EXPECT_THAT(ErrorOf(execution.Run({{x.dtype, x.shape, x.strides, bad}, all}, outputs)),
                HasSubstr("its address is null or not a multiple"));
    EXPECT_EQ(ErrorOf(execution.ResultShapes()), "the last run failed");
  }
}

std::string ObjectOf(const std::string& source) {
  Module module{"test", source};
  Must(Must(cpu::MakeToolchain(HostCpu(FindCpu("portable")), false)).compile(module, [] {
    return false;
  }));
  return module.binary;
}

std::string Calling(const std::string& callee, const std::string& factor) {
  return ObjectOf(Cat("declare float @", callee, "(float)\ndefine float @f(float %x) nounwind {\n",
                      "%y = call float @", callee, "(float %x)\n%z = fmul float %y, ", factor,
                      "\nret float %z\n}"));
}

TEST_F(HostProgramTest, ObjectsWithOneEntryKeepTheirOwnConstantsAndCalls) {
  const std::string first = Calling("cbrtf", "1.5"), second = Calling("floorf", "-5.0");
  std::vector<ObjectFile> objects = {{first, "f"}, {second, "f"}};
  const HostMemory code = Must(Link(objects));
  EXPECT_FLOAT_EQ(reinterpret_cast<float (*)(float)>(objects[0].address)(8), 3);
  EXPECT_EQ(reinterpret_cast<float (*)(float)>(objects[1].address)(2.5), -10);
}

TEST_F(HostProgramTest, TheLinkerNamesWhatItCannotDo) {
  const auto error_of = [](std::string_view bytes, std::string_view entry = "f") {
    std::vector<ObjectFile> objects = {{bytes, entry}};
    return ErrorOf(Link(objects));
  };
  const std::string whole = Calling("floorf", "3.0");
  EXPECT_EQ(error_of("junk"), "cannot link f: it is no object file");
  EXPECT_EQ(error_of(whole, "g"), "cannot link g: it lacks its entry");
  EXPECT_EQ(error_of(Calling("nowhere", "3.0")), "cannot link f: no library has nowhere");
  EXPECT_EQ(error_of(ObjectOf("@f = global i32 1")), "cannot link f: it has variables");
  for (size_t size = 0; size < whole.size(); size += 7)
    EXPECT_NE(error_of(whole.substr(0, size)), "OK") << size;
}

}  // namespace
}  // namespace detfuse
