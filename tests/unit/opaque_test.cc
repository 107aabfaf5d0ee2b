#include "ir/text.h"
#include "ops/interpreter.h"
#include "ops/ops.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

using testing::HasSubstr;

constexpr char kText[] = R"(dfir 1
graph @g(%x: f32[n,4]) {
  %kept = opaque(%x) : i64[k,2*n] from "nms"
  %y = reshape(%kept) {shape=[2*k*n]} : i64[2*k*n]
  return %y
}
)";

TEST(Opaque, DefinesSymbolsAndPrintsAsItWasRead) {
  WeightFile weights("unused");
  EXPECT_EQ(Print(ParseGraph(kText), weights), kText);
}

TEST(Opaque, NeedsATypeWhoseNewSymbolsAreBare) {
  const auto error = [](std::string_view type) {
    return ErrorOf(
        Parse(Cat("graph @g(%x: f32[4]) { %y = opaque(%x)", type, " return %y }"), Ops()));
  };
  EXPECT_THAT(error(""), HasSubstr("expected its type"));
  EXPECT_THAT(error(" : f32[2*k]"), HasSubstr("no input has the extent k"));
}

TEST(Opaque, IsNeitherCompiledNorInterpreted) {
  const auto refused = HasSubstr("opaque \"nms\": only the host can compute it");
  EXPECT_THAT(ErrorOf(Interpret(ParseGraph(kText), {Floats({1, 4}, {1, 2, 3, 4})})), refused);
  CompileOptions options;
  options.source_only = true;
  EXPECT_THAT(ErrorOf(Compile(ParseGraph(kText), options)), refused);
}

}  // namespace
}  // namespace detfuse
