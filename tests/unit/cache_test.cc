#include "codegen/cache.h"

#include <fstream>

#include "base/parallel.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

namespace fs = std::filesystem;

std::vector<Path> Entries(const Path& folder) { return {fs::directory_iterator(folder), {}}; }

class Cache : public testing::Test {
 protected:
  Compiled Build(std::string_view op = "relu", int arch = 80) {
    CompileOptions options = At(Precision::kFp32, arch);
    options.cache_dir = folder_;
    return Must(
        Compile(ParseGraph(Cat("graph @g(%x: f32[1]) { %y = ", op, "(%x) return %y }")), options));
  }

  TemporaryFolder temporary_;
  Path folder_ = temporary_.path() / "cache";
};

TEST_F(Cache, IsKeyedOnSourceAndArchitecture) {
  const Compiled cold = Build(), warm = Build();
  EXPECT_EQ(cold.build.compiled, 1);
  EXPECT_EQ(warm.build.cached, 1);
  EXPECT_EQ(warm.plan.modules[0].binary, cold.plan.modules[0].binary);
  EXPECT_EQ(warm.plan.modules[0].assembly, cold.plan.modules[0].assembly);
  EXPECT_EQ(Build("tanh").build.compiled, 1);
  EXPECT_EQ(Build("relu", 86).build.compiled, 1);
}

TEST_F(Cache, RecompilesAndReplacesADamagedEntry) {
  Build();
  const Path entry = Entries(folder_).at(0);
  const std::string whole = Must(ReadFile(entry));
  std::string flipped = whole;
  flipped[whole.size() - 100] ^= 1;
  for (const std::string& damaged : {std::string(), whole.substr(0, whole.size() / 2), flipped}) {
    Must(WriteFiles({{entry, damaged}}));
    EXPECT_EQ(Build().build.compiled, 1);
    EXPECT_EQ(Build().build.cached, 1);
  }
}

TEST_F(Cache, ThatCannotBeWrittenStopsNothing) {
  std::ofstream(folder_) << "a file where the folder should be";
  const Compiled compiled = Build();
  EXPECT_FALSE(compiled.plan.modules[0].binary.empty());
  EXPECT_THAT(ErrorOf(compiled.build.cache), testing::HasSubstr(folder_.string()));
}

TEST_F(Cache, NeverShowsAReaderPartOfAnEntry) {
  const KernelCache cache{CacheFolder(folder_)};
  const Module module{.binary = std::string(1 << 18, 'x')};
  Must(cache.Store("key", module));
  ParallelFor(100, 4, [&](int64_t i) {
    Module loaded;
    EXPECT_TRUE(i % 2 == 0 ? cache.Store("key", module).ok() : cache.Load("key", loaded));
  });
  EXPECT_EQ(Entries(folder_).size(), 1);
}

TEST_F(Cache, DropsWhatWasUsedLongestAgoAndNothingOfOthers) {
  const KernelCache cache(CacheFolder(folder_), 2500);
  Module module{.binary = std::string(1000, 'x')};
  for (const char* key : {"a", "b", "c"}) Must(cache.Store(key, module));
  for (const char* name : {"notes.txt", "mine.dfkernel", ".detfuse-notes"})
    Must(WriteFiles({{folder_ / name, std::string(9000, 'x')}}));
  for (const Path& entry : Entries(folder_))
    fs::last_write_time(entry, fs::last_write_time(entry) - std::chrono::hours(1));
  EXPECT_TRUE(cache.Load("a", module) && cache.Load("c", module));
  cache.Trim();
  EXPECT_FALSE(cache.Load("b", module));
  EXPECT_EQ(Entries(folder_).size(), 5);
}

}  // namespace
}  // namespace detfuse
