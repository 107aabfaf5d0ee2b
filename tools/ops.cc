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
  std::cout << "# Ops\n\nThis page lists the ONNX operators that detfuse imports, and then the ops "
               "of its own [IR](ir.md).\n`detfuse ops` prints the same page. `map` is an NCHW "
               "feature map, and an extent is the size of a\ndimension. Operands in square "
               "brackets are optional.\n\n## ONNX operators\n\nThe second column names the main IR "
               "ops that an operator becomes. The importer itself resolves\nthe operators that "
               "become nothing. A value follows from constants and shapes if it does not\ndepend "
               "on the contents of any input. [ONNX import](onnx.md) has the general rules.\n\n| "
               "Operator | Becomes | Limits and notes |\n|---|---|---|\n";
  for (const auto& [name, rule] : AllOnnxRules()) {
    const std::string becomes =
        rule.becomes.empty() ? "Nothing"
                             : Cat("`", absl::StrReplaceAll(rule.becomes, {{", ", "`, `"}}), "`");
    std::cout << Cat("| ", name, " | ", becomes, " | ", rule.limits, " |\n");
  }
  PrintOps(
      "Anchors",
      "An anchor is an op that needs a [kernel](kernels.md) of its own. The pointwise ops after it "
      "can be\nfused into that kernel, as its epilogue. `pads` are top, left, bottom and right.",
      OpKind::kAnchor);
  PrintOps("Composite ops",
           "These ops have no kernel. The pass `lower-matmul` rewrites `matmul`, and the pass "
           "`decompose`\nrewrites the others as simpler ops with fp32 intermediates. The reference "
           "interpreter, `ref`,\nevaluates them directly.",
           OpKind::kComposite);
  PrintOps("Pointwise ops",
           "Operands broadcast as in NumPy. Every op except the comparisons propagates NaN. "
           "Integers are\ncomputed in 64 bits, and wrap on overflow.",
           OpKind::kPointwise);
  PrintOps("Samplers",
           "A sampler reads a few elements of its operand from memory for each element of its "
           "result. It can be\nfused into any kernel whose result has the same shape.",
           OpKind::kSampler);
  PrintOps("Views", "These ops only change how elements are indexed, and usually need no kernel.",
           OpKind::kView);
  return {};
}

}  // namespace detfuse
