// Other tests skip without these. `./dev test` installs them, so there a lack is a failure.
#include "base/file.h"
#include "codegen/cuda/nvrtc.h"
#include "tests/unit/harness.h"

namespace detfuse {
namespace {

TEST(Prerequisites, AreAllHere) {
  if (Environment("DETFUSE_TEST_COMPLETE").empty()) GTEST_SKIP() << "some may be missing";
  EXPECT_EQ(ErrorOf(cpu::FindLlvm()), "OK");
  EXPECT_GE(Must(Nvrtc::Find(80)).version(), 13000);
  EXPECT_NE(Environment("DETFUSE_TEST_ARM"), "");
}

}  // namespace
}  // namespace detfuse
