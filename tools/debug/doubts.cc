#include "tools/debug/doubts.h"

#include <cmath>

#include "ops/interpreter.h"
#include "ops/ops.h"
#include "passes/analysis/ranges.h"

namespace detfuse {
namespace {

// `Get` and `Set` take row-major tensors of this type.
DType Wide(DType type) { return IsFloat(type) ? DType::kF32 : DType::kI64; }

double Get(const Tensor& x, int64_t at) {
  return x.dtype == DType::kF32 ? x.as<float>()[at] : static_cast<double>(x.as<int64_t>()[at]);
}

void Set(const Tensor& x, int64_t at, double value) {
  if (x.dtype == DType::kF32) {
    x.as<float>()[at] = static_cast<float>(value);
  } else {
    x.as<int64_t>()[at] = static_cast<int64_t>(std::min(value, 0x1p63 - 1024));
  }
}

// How near a float operand must be to a jump of the node's result, as a share of its largest value,
// for the call to be close. Each layer of a quantised network starts from exact values, so in fp32
// it has far less than the tolerance to lose.
double Closeness(const Node& node, double tolerance) {
  constexpr double kFp32Tolerance = 1e-4, kFp32Layer = 1e-5;
  if (node.is(op::kQuantize) && tolerance <= kFp32Tolerance) return kFp32Layer;
  return node.is(OpKind::kPointwise) && (!IsFloat(node.type.dtype) || node.has(kWhole)) ? tolerance
                                                                                        : 0;
}

// The least and the greatest outcome of each element.
struct Hull {
  Status Include(const Tensor& outcome) const {
    ASSIGN_OR_RETURN(const Tensor wide, Convert(outcome, low.dtype));
    for (int64_t i = 0, count = low.size(); i < count; ++i) {
      const double x = Get(wide, i);
      if (x < Get(low, i)) Set(low, i, x);
      if (x > Get(high, i)) Set(high, i, x);
    }
    return {};
  }

  // Weights have both signs, so an element moves by as much as the map's ends would move it if they
  // were all positive.
  Status IncludeProduct(const Node& node, std::vector<Tensor> operands, std::array<Tensor, 2> map,
                        const Bindings& bindings) const {
    Tensor& filter = operands[node.op->data_operand + 1];
    ASSIGN_OR_RETURN(filter, Copy(filter, Wide(filter.dtype)));
    for (int64_t i = 0, count = filter.size(); i < count; ++i)
      Set(filter, i, std::abs(Get(filter, i)));
    for (Tensor& end : map) {
      operands[node.op->data_operand] = end;
      ASSIGN_OR_RETURN(end, EvaluateOn(node, operands, bindings));
      ASSIGN_OR_RETURN(end, Convert(end, low.dtype));
    }
    for (int64_t i = 0, count = low.size(); i < count; ++i) {
      const double reach = std::abs(Get(map[1], i) - Get(map[0], i));
      Set(low, i, Get(low, i) - reach);
      Set(high, i, Get(high, i) + reach);
    }
    return {};
  }

  Tensor low, high;
};

}  // namespace

StatusOr<Doubts::Ends> Doubts::EndsOf(const Node& node, const Tensor& value, double share) const {
  const double shift = share > 0 ? share * LargestMagnitude(value) : 0;
  Ends ends;
  for (const int side : {0, 1}) {
    ASSIGN_OR_RETURN(ends[side], Copy(value, Wide(value.dtype)));
    if (Has(node)) {
      for (const auto& [at, low, high] : doubts_.at(&node)) Set(ends[side], at, side ? high : low);
    }
    for (int64_t i = 0, count = shift > 0 ? value.size() : 0; i < count; ++i)
      Set(ends[side], i, Get(ends[side], i) + (side ? shift : -shift));
  }
  return ends;
}

Status Doubts::Add(const Node& node, const std::vector<Tensor>& operands, const Tensor& value,
                   const Bindings& bindings, bool bound_products) {
  const auto rounded = [&](const Node* operand) { return Rounded(*operand); };
  if ((node.computed() && IsFloat(node.type.dtype)) || std::ranges::any_of(node.operands, rounded))
    rounded_.insert(&node);
  std::map<int, Ends> open;  // By the operands' places.
  for (int i = 0; const Node* operand : node.operands) {
    const bool shifts = rounded(operand) && IsFloat(operand->type.dtype);
    const double share = shifts ? Closeness(node, tolerance_) : 0;
    if (share > 0 || Has(*operand)) {
      ASSIGN_OR_RETURN(open[i], EndsOf(*operand, operands[i], share));
    }
    ++i;
  }
  if (open.empty()) return {};

  Hull hull;
  ASSIGN_OR_RETURN(hull.low, Copy(value, Wide(value.dtype)));
  ASSIGN_OR_RETURN(hull.high, Copy(value, Wide(value.dtype)));
  if (const int map = node.op->data_operand; bound_products && open.contains(map)) {
    RETURN_IF_ERROR(hull.IncludeProduct(node, operands, open[map], bindings));
  } else {
    // A pointwise op's operands may each go their own way.
    const bool apart = node.is(OpKind::kPointwise);
    for (int corner = 0; corner < (apart ? 1 << open.size() : 2); ++corner) {
      std::vector<Tensor> moved = operands;
      for (int bit = 0; const auto& [i, ends] : open)
        moved[i] = ends[(corner >> (apart ? bit++ : 0)) & 1];
      // If it fails, an index has strayed, so the device did not go that way.
      if (const auto outcome = EvaluateOn(node, std::move(moved), bindings); outcome.ok())
        RETURN_IF_ERROR(hull.Include(*outcome));
    }
  }
  std::vector<Doubt> found;
  for (int64_t i = 0, count = value.size(); i < count; ++i) {
    const double low = Get(hull.low, i), high = Get(hull.high, i);
    if (low < high) found.push_back({i, low, high});
  }
  if (!found.empty()) doubts_[&node] = std::move(found);
  return {};
}

bool Doubts::Admits(const Node& node, const Numbers& own, const Numbers& got,
                    double allowed) const {
  if (own.size() != got.size()) return false;
  const std::vector<Doubt>& doubts = doubts_.at(&node);
  auto next = doubts.begin();
  for (int64_t i = 0; i < std::ssize(own); ++i) {
    double nearest = own[i];
    if (next != doubts.end() && next->at == i) {
      nearest = std::clamp<double>(got[i], next->low, next->high);
      ++next;
    }
    const bool same = got[i] == nearest || (std::isnan(got[i]) && std::isnan(own[i]));
    if (!same && !(std::abs(got[i] - nearest) <= allowed)) return false;
  }
  return true;
}

StatusOr<Tensor> Doubts::Nearest(const Node& node, const Tensor& own, const Tensor& got) const {
  if (!Has(node) || own.size() != got.size()) return own;
  ASSIGN_OR_RETURN(const Tensor best, Copy(own, Wide(own.dtype)));
  ASSIGN_OR_RETURN(const Tensor goal, Convert(got, best.dtype));
  for (const auto& [at, low, high] : doubts_.at(&node)) {
    if (!std::isnan(Get(goal, at))) Set(best, at, std::clamp(Get(goal, at), low, high));
  }
  return Convert(best, own.dtype);
}

}  // namespace detfuse
