#include "frontend/onnx/capability.h"

#include <fnmatch.h>

#include "base/near_names.h"
#include "frontend/onnx/onnxruntime_costs.h"
#include "frontend/onnx/onnxruntime_guards.h"
#include "frontend/onnx/ops.h"
#include "ops/ops.h"

namespace detfuse {
namespace {

int64_t WorkOf(const Node& node) {
  if (!node.has(kMultiplies)) return node.is(op::kRoiAlign) ? INT64_MAX : 0;
  const Shape& right = node.operands[1]->type.shape;
  const Dim depth =
      node.has(kConvolves) ? Product({right.begin() + 1, right.end()}) : right.end()[-2];
  return std::max<int64_t>((Product(node.type.shape) * depth).constant().value_or(INT64_MAX), 1);
}

}  // namespace

std::optional<Nodes> TryNode(Importer& importer, const onnx::NodeProto& node) {
  const std::list<Node>& all = importer.graph().nodes;
  const size_t before = all.size();
  if (!importer.Try(node)) return std::nullopt;
  Nodes made;
  for (auto at = std::prev(all.end(), all.size() - before); at != all.end(); ++at)
    made.push_back(&*at);
  return made;
}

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
               const DivisionOptions& division)
    : division_(division) {
  constexpr int kMaxRounds = 8;
  const InferredTensors inferred = InferCut(file, options, cut);
  for (int round = 0; round < kMaxRounds; ++round) {
    importer_ = std::make_unique<Importer>(file, options, inferred);
    importer_->Start(cut).IgnoreError();  // The readers of such an input will tell.
    findings_.clear();
    const size_t known = barred.size() + foreign_.size();
    for (const onnx::NodeProto* node : cut.nodes) {
      Requirements guards;
      findings_.push_back(Examine(*node, barred, guards));
      findings_.back().guards = guards.open();
    }
    const std::set<std::string> open = importer_->selections().NeverPutBack();
    for (const onnx::NodeProto* node : cut.nodes) {
      if (open.contains(Describe(*node)))
        barred.emplace(node, "the number of its rows depends on the data");
    }
    if (barred.size() + foreign_.size() == known) break;
  }
}

// ONNX Runtime fuses quantisers with what lies between them, but only if it has them all.
Status Survey::CheckSpeed(const onnx::NodeProto& node, const Nodes& made) {
  if (node.op_type() == "MatMul" && !importer_->IsWeight(node.input()[1]))
    return Invalid("it multiplies two matrices that only a run gives, which a library does faster");
  if (division_.host == Host::kAny) return {};
  const auto quantised = [&](const std::string& name) { return dequantised_.contains(name); };
  if (node.op_type() == "QuantizeLinear" || node.op_type() == "DequantizeLinear" ||
      std::ranges::any_of(node.input(), quantised))
    return Invalid("it is quantised, and ONNX Runtime's int8 kernels are faster");
  return CheckKernelSpeed(made, division_.host == Host::kOnnxRuntimeOnCpu);
}

Survey::Finding Survey::Examine(const onnx::NodeProto& node, const Reasons& barred,
                                Requirements& guards) {
  const size_t failures = importer_->failures().size();
  const auto bar = barred.find(&node);
  if (node.op_type() == "DequantizeLinear")
    dequantised_.insert(node.output().begin(), node.output().end());
  // These would count rows. Any other is imported for the types of its results.
  if (foreign_.contains(&node) ||
      (bar != barred.end() && (node.op_type() == "NonZero" || node.op_type() == "ReduceSum"))) {
    importer_->PassOver(node);
    return {.reason = bar != barred.end() ? bar->second : foreign_[&node]};
  }
  const std::optional<std::string> untyped = importer_->FindUntyped(node);
  const std::optional<Nodes> made = TryNode(*importer_, node);
  if (made && division_.host != Host::kAny) {
    if (const Status agrees = AddOnnxRuntimeGuards(node, *made, *importer_, guards); !agrees.ok())
      return {.reason = foreign_[&node] = Cat(agrees.message())};
  }
  if (bar != barred.end()) return {.reason = bar->second};
  if (const std::string op = OperatorOf(node); !AllOnnxRules().contains(op))
    return {.reason = Cat(op == node.op_type() ? "it" : Quoted(op), " is not supported")};
  if (untyped) return {.reason = Cat(kUntyped, Quoted(*untyped))};
  if (!made) return {.reason = importer_->failures()[failures].Reason()};
  if (const Status fast = division_.greedy ? Status() : CheckSpeed(node, *made); !fast.ok())
    return {.reason = Cat(fast.message())};
  Finding finding;
  for (const Node* op : *made) finding.work = SaturatingAdd(finding.work, WorkOf(*op));
  finding.role = division_.greedy || finding.work > 0 ? Role::kHeavy : Role::kLight;
  finding.gives_sizes = std::ranges::any_of(
      Infer({node.output()}), [](const auto& entry) { return entry.second.elements.has_value(); });
  return finding;
}

}  // namespace detfuse
