// Random models whose 16-bit types only casts and outputs must honour, as an ONNX file's are.
#include "tests/fuzz/generator.h"
#include "tests/unit/harness.h"
#include "tools/debug/fault.h"

namespace detfuse {
namespace {

void ExpectAgreementWithRef(const std::string& device, int seeds) {
  const TemporaryFolder folder;
  int tried = 0;
  for (int seed = 0; seed < SeedCount(seeds); ++seed) {
    Case subject = std::move(MakeCases(MakeModel(seed), device, folder.path())[0]);
    Graph& model = subject.model;
    if (std::ranges::none_of(model.nodes, &Node::narrow)) continue;
    ++tried;
    model.excess_precision = true;
    const Node& kept = *std::next(model.nodes.begin(), seed % model.nodes.size());
    if (!kept.leaf() && !kept.name.empty()) subject.flags.options.keep_fp32 = {kept.name};
    const Fault fault = Examine(subject, Must(Expect(subject)));
    EXPECT_TRUE(fault.kind == Fault::kNone || fault.kind == Fault::kRounding)
        << "seed " << seed << ": " << fault.text;
  }
  EXPECT_GT(tried, 0);
}

TEST(ExcessPrecision, AgreesWithRefOnAGpu) {
  ExpectAgreementWithRef(OnHardware() ? "cuda" : "sim", 12);
}

TEST(ExcessPrecision, AgreesWithRefOnTheCpu) {
  SKIP_WITHOUT_CPU("portable");
  ExpectAgreementWithRef("cpu", 40);
}

}  // namespace
}  // namespace detfuse
