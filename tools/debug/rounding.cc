// Tells a wrong kernel from a model that magnifies honest rounding.
#include <cmath>
#include <random>
#include <ranges>
#include <span>

#include "tools/debug/check.h"
#include "tools/debug/ties.h"

namespace detfuse {
namespace {

float UnitOf(DType type) {
  return type == DType::kBF16 ? 0x1p-8f : type == DType::kF16 ? 0x1p-11f : 0x1p-23f;
}

bool IsMapOf(const Node& anchor, int operand) {
  const int map = operand - anchor.op->data_operand;
  return (anchor.is(op::kResize, op::kLayerNorm, op::kAffineGroupNorm) && map == 0) ||
         (map >= 0 && map < anchor.count_maps());
}

class Jitter {
 public:
  // `unit` and `of_largest` are as `Slack` takes them.
  Jitter(const Graph& model, const CompileOptions& options, float unit, float of_largest)
      : working_(WorkingType(options.precision)),
        unit_(
            std::max(unit, UnitOf(options.precision == Precision::kTf32 ? DType::kF16 : working_))),
        of_largest_(of_largest) {
    for (const Node& node : model.nodes) {
      const auto rounded = [&](const Node* operand) { return rounded_.contains(operand); };
      if (node.has(kWhole)) continue;  // They are exact.
      // A concat has memory of its own, which is narrow for all its readers if it is for one.
      if (node.computed() || std::ranges::any_of(node.operands, rounded) ||
          (node.is(op::kConcat) && working_ != DType::kF32) ||
          (node.is(OpKind::kInput) && options.native_edges && node.type.rank() == 4)) {
        rounded_.insert(&node);
      }
    }
    for (const Node& node : std::views::reverse(model.nodes)) {
      for (int i = 0; i < std::ssize(node.operands); ++i) {
        if (!IsMapOf(node, i) && (node.is(op::kRoiAlign) || exact_.contains(&node)) &&
            !node.operands[i]->is(OpKind::kAnchor)) {
          exact_.insert(node.operands[i]);
        }
      }
    }
  }

  // What an output of this type may lose below the least normal number.
  float Underflow(DType type) const {
    return type == DType::kF16 || working_ == DType::kF16 ? 0x1p-23f : 0x1p-120f;
  }

  void Apply(const Node& user, std::vector<Tensor>& operands) {
    for (int i = 0; i < std::ssize(operands); ++i) {
      const Node& value = *user.operands[i];
      const bool rounds = rounded_.contains(&value) && !exact_.contains(&value);
      if (!IsFloat(value.type.dtype) || user.is(OpKind::kView) || !(rounds || IsMapOf(user, i)))
        continue;
      const bool tf32 = user.has(kConvolves) && user.get(attr::kTf32);
      const float unit =
          std::max({unit_, UnitOf(value.type.dtype), tf32 ? UnitOf(DType::kF16) : 0});
      operands[i] = Shaken(operands[i], 2 * unit, rounds ? of_largest_ : 0).value_or(operands[i]);
    }
  }

 private:
  StatusOr<Tensor> Shaken(const Tensor& tensor, float of_itself, float of_largest) {
    ASSIGN_OR_RETURN(Tensor shaken, Copy(tensor, DType::kF32));
    const std::span elements(shaken.as<float>(), shaken.size());
    float largest = 0;
    for (const float x : elements) largest = std::max(largest, std::isfinite(x) ? std::abs(x) : 0);
    const bool half = working_ == DType::kF16 || tensor.dtype == DType::kF16;
    std::uniform_real_distribution<float> share(-1, 1);
    for (float& x : elements) {
      if (!std::isfinite(x)) continue;
      // A sum that nearly cancels may do so wholly, which a test for equality can tell.
      if (std::abs(x) < largest * of_largest && share(random_) > 0.5f) {
        x = 0;
        continue;
      }
      x +=
          share(random_) * (std::abs(x) * of_itself + largest * of_largest + (half ? 0x1p-24f : 0));
      if (half && std::abs(x) > 65504 && share(random_) > 0) x *= INFINITY;
    }
    return shaken;
  }

  DType working_;
  float unit_, of_largest_;
  NodeSet rounded_, exact_;
  std::mt19937 random_;
};

}  // namespace

StatusOr<std::vector<Tensor>> Slack(const Job& job, const Results& expected, int runs, float unit,
                                    float of_largest) {
  constexpr float kMargin = 3;
  Jitter jitter(job.model, job.options, unit, of_largest);
  std::vector<Tensor> slack;
  for (const Tensor& output : expected.outputs) {
    ASSIGN_OR_RETURN(slack.emplace_back(), Tensor::Allocate(DType::kF32, output.shape));
    std::fill_n(slack.back().as<float>(), output.size(), jitter.Underflow(output.dtype));
  }
  // A jittered selection would shuffle its rows, and so excuse any fault in them.
  Selected selected = job.selected;
  if (selected.empty() && std::ranges::any_of(job.model.nodes, Selects)) {
    const auto keep = [&](const Node& node, const std::vector<Tensor>& operands) {
      if (Selects(node)) selected[&node] = operands;
    };
    RETURN_IF_ERROR(Interpret(job.model, job.inputs, job.options.threads, {keep}).status());
  }
  const auto shake = [&](const Node& node, std::vector<Tensor>& operands) {
    if (selected.contains(&node)) operands = selected.at(&node);
    if (!selected.contains(&node)) jitter.Apply(node, operands);
  };
  for (int run = 0; run < runs; ++run) {
    const StatusOr<Results> shaken = Interpret(job.model, job.inputs, job.options.threads, {shake});
    if (shaken.status().code() == StatusCode::kInvalidArgument) continue;  // An index has strayed.
    RETURN_IF_ERROR(shaken.status());
    for (size_t i = 0; i < slack.size(); ++i) {
      if (shaken->outputs[i].shape != slack[i].shape) continue;
      ASSIGN_OR_RETURN(const Numbers got, ToVector<float>(shaken->outputs[i]));
      ASSIGN_OR_RETURN(const Numbers wanted, ToVector<float>(expected.outputs[i]));
      for (size_t at = 0; at < got.size(); ++at) {
        if (got[at] == wanted[at] || (std::isnan(got[at]) && std::isnan(wanted[at]))) continue;
        const float moved = std::abs(got[at] - wanted[at]);
        float& allowed = slack[i].as<float>()[at];
        allowed = std::isnan(moved) ? INFINITY : std::max(allowed, kMargin * moved);
      }
    }
  }
  return slack;
}

}  // namespace detfuse
