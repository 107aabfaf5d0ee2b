// Prints the manual's page of ops from the tables that define them.
#include "ops/ops.h"

#include <span>

#include "absl/strings/str_replace.h"
#include "frontend/onnx/node.h"
#include "ir/text.h"
#include "tools/job.h"

namespace detfuse {
namespace {

std::string Describe(const AttributeDef& def) {
  const std::string value = Print(def.value);
  if (def.words.empty()) return Cat("`", def.name, "=", value, "`");
  return Cat("`", def.name, "=", value, "` (or ", Join(std::span(def.words).subspan(1), ", "), ")");
}

void PrintOps(std::string_view title, std::string_view about, OpKind kind) {
  const bool pointwise = kind == OpKind::kPointwise;
  std::cout << "\n## " << title << "\n\n"
            << about << "\n\n| Op | " << (pointwise ? "Takes" : "Attributes and their defaults")
            << " | Result |\n|---|---|---|\n";
  for (const auto& [name, op] : Ops()) {
    constexpr Named<Takes> kTakes[] = {{Takes::kFloats, "Floats"},
                                       {Takes::kIntegers, "Integers"},
                                       {Takes::kEither, "Floats or integers"},
                                       {Takes::kAny, "Any types"}};
    if (op.kind != kind) continue;
    std::cout << Cat(
        "| `", name, "(", op.operands.names, ")` | ",
        pointwise ? Cat(NameIn(kTakes, op.takes)) : Join(op.attributes, ", ", Describe), " | ",
        op.summary, " |\n");
  }
}

}  // namespace

Status OpsCommand(const Flags&) {
  std::cout << "# Ops\n\n`detfuse ops` prints this page from the tables that define them.\n\n## "
               "ONNX operators\n\n"
               "Those that become nothing are done at import. [ONNX import](onnx.md) has the "
               "general rules.\n\n"
               "| Operator | Becomes | Limits and notes |\n|---|---|---|\n";
  for (const auto& [name, rule] : AllOnnxRules()) {
    const std::string becomes =
        rule.becomes.empty() ? "Nothing"
                             : Cat("`", absl::StrReplaceAll(rule.becomes, {{", ", "`, `"}}), "`");
    std::cout << Cat("| ", name, " | ", becomes, " | ", rule.limits, " |\n");
  }
  PrintOps("Anchors",
           "Each has a [kernel](kernels.md) of its own, which its epilogue shares. `pads` are top, "
           "left, bottom and right.",
           OpKind::kAnchor);
  PrintOps("Composite ops",
           "These have no kernel. The pass `decompose` writes each in simpler ops, whose steps are "
           "in fp32, and `lower-matmul` does so for `matmul`. `ref` evaluates them as they stand.",
           OpKind::kComposite);
  PrintOps("Pointwise ops",
           "Operands broadcast as in NumPy. NaN passes through all but the comparisons. Integers "
           "are computed in 64 bits, and wrap.",
           OpKind::kPointwise);
  PrintOps("Samplers", "Each reads its operand from memory, in any kernel that has its shape.",
           OpKind::kSampler);
  PrintOps("Views", "These only rename elements, and usually cost no kernel.", OpKind::kView);
  return {};
}

}  // namespace detfuse
