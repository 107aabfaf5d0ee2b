#include "frontend/onnx_survey.h"

#include <fnmatch.h>

#include "frontend/onnx_ops.h"
#include "ops/ops.h"
#include "runtime/near_names.h"

namespace detfuse {
namespace {

int64_t WorkOf(const Node& node) {
  if (!IsConv(node) && !node.is("matmul")) return node.is("roi_align") ? INT64_MAX : 0;
  const Shape& right = node.operands[1]->type.shape;
  const Dim depth = IsConv(node) ? Product({right.begin() + 1, right.end()}) : right.end()[-2];
  return std::max<int64_t>((Product(node.type.shape) * depth).constant().value_or(INT64_MAX), 1);
}

}  // namespace

Status Exclude(const Cut& cut, const std::vector<std::string>& patterns, Reasons& barred) {
  for (const std::string& pattern : patterns) {
    std::vector<std::string> others;
    for (const onnx::NodeProto* node : cut.nodes) {
      std::string name = NameOf(*node);
      if (name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0) {
        barred[node] = "it is excluded";
      } else {
        others.push_back(std::move(name));
      }
    }
    if (others.size() == cut.nodes.size())
      return Invalid("no node to exclude matches ", Quoted(pattern),
                     NearNames(pattern, std::move(others)));
  }
  return {};
}

Survey::Survey(const OnnxFile& file, const LoadOptions& options, const Cut& cut, Reasons& barred,
               bool greedy) {
  constexpr int kMaxRounds = 8;
  const InferredTensors inferred = InferCut(file, options, cut);
  for (int round = 0; round < kMaxRounds; ++round) {
    importer_ = std::make_unique<Importer>(file, options, inferred);
    importer_->Start(cut).IgnoreError();  // The readers of such an input will tell.
    findings_.clear();
    for (const onnx::NodeProto* node : cut.nodes)
      findings_.push_back(Examine(*node, barred, greedy));
    const size_t known = barred.size();
    const std::set<std::string> open = importer_->selections().NeverPutBack();
    for (const onnx::NodeProto* node : cut.nodes) {
      if (open.contains(Describe(*node)))
        barred.emplace(node, "the number of its rows depends on the data");
    }
    if (barred.size() == known) break;
  }
}

Survey::Finding Survey::Examine(const onnx::NodeProto& node, const Reasons& barred, bool greedy) {
  const std::list<Node>& made = importer_->graph().nodes;
  const size_t before = made.size(), failures = importer_->failures().size();
  const auto bar = barred.find(&node);
  // These would count rows. Any other is imported for the types of its results.
  if (bar != barred.end() && (node.op_type() == "NonZero" || node.op_type() == "ReduceSum")) {
    importer_->PassOver(node);
    return {.reason = bar->second};
  }
  const std::optional<std::string> untyped = importer_->FindUntyped(node);
  const bool imported = importer_->Try(node);
  if (bar != barred.end()) return {.reason = bar->second};
  if (const std::string op = OperatorOf(node); !AllOnnxRules().contains(op))
    return {.reason = Cat(op == node.op_type() ? "it" : Quoted(op), " is not supported")};
  if (untyped) return {.reason = Cat(kUntyped, Quoted(*untyped))};
  if (!imported) return {.reason = importer_->failures()[failures].Reason()};
  if (node.op_type() == "MatMul" && !greedy && !importer_->IsWeight(node.input()[1]))
    return {.reason =
                "it multiplies two matrices that only a run gives, which a library does faster"};
  Finding finding;
  for (auto at = std::prev(made.end(), made.size() - before); at != made.end(); ++at)
    finding.work = SaturatingAdd(finding.work, WorkOf(*at));
  finding.role = greedy || finding.work > 0 ? Role::kHeavy : Role::kLight;
  finding.gives_sizes = std::ranges::any_of(
      Infer({node.output()}), [](const auto& entry) { return entry.second.elements.has_value(); });
  return finding;
}

}  // namespace detfuse
