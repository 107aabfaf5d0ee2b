#include "runtime/overlap.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace detfuse {
namespace {

struct Addresses {
  explicit Addresses(const Tensor& tensor) : tensor(tensor) {
    const Tensor::Span span = tensor.span();
    begin = SaturatingAdd(reinterpret_cast<int64_t>(tensor.data), span.begin);
    end = SaturatingAdd(reinterpret_cast<int64_t>(tensor.data), span.end);
  }

  const Tensor& tensor;
  int64_t begin, end;
};

// Any multiple of `stride`, from 0 to `most` times.
struct Term {
  int64_t stride, most;
  int64_t reach = 0, divisor = 0;  // Of the sums of this term and the later ones.
};

// Whether a sum of the terms, longest stride first, can lie in `low` to `high`. In views of one
// buffer each stride passes over nearly all the later ones, which leaves it a choice or two.
bool CanSumTo(std::span<const Term> terms, int64_t low, int64_t high, int& budget) {
  low = std::max<int64_t>(low, 0);
  if (terms.empty()) return low == 0;
  const auto& [stride, most, reach, divisor] = terms[0];
  if (std::min(high, reach) / divisor * divisor < low) return false;
  const int64_t rest = reach - stride * most;
  for (int64_t n = std::min(most, high / stride); n >= 0 && n * stride + rest >= low; --n) {
    --budget;
    if (budget < 0 || CanSumTo(terms.subspan(1), low - n * stride, high - n * stride, budget))
      return true;
  }
  return false;
}

// Counts up from the first byte of `a` and down from the last of `b`, to see if they can meet.
bool Overlap(const Addresses& a, const Addresses& b) {
  if (std::max(a.begin, b.begin) >= std::min(a.end, b.end)) return false;
  constexpr int64_t kPastAnyMemory = int64_t{1} << 60;
  std::map<int64_t, int64_t, std::greater<>> steps;
  for (const auto& [tensor, begin, end] : {a, b}) {
    if (SaturatingAdd(begin, kPastAnyMemory) < end) return true;
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      if (tensor.shape[axis] > 1 && tensor.strides[axis] != 0)
        steps[std::abs(tensor.strides[axis]) * SizeOf(tensor.dtype)] += tensor.shape[axis] - 1;
    }
  }
  std::vector<Term> terms = ListOf(steps, [](const auto& it) { return Term{it.first, it.second}; });
  int64_t reach = 0, divisor = 0;
  for (auto term = terms.rbegin(); term != terms.rend(); ++term) {
    term->reach = reach += term->stride * term->most;
    term->divisor = divisor = std::gcd(divisor, term->stride);
  }
  const int64_t distance = b.end - 1 - a.begin;
  const int64_t within_elements = SizeOf(a.tensor.dtype) + SizeOf(b.tensor.dtype) - 2;
  int budget = 1 << 18;
  return CanSumTo(terms, distance - within_elements, distance, budget);
}

}  // namespace

Status CheckApart(const Plan& plan, const std::vector<Tensor>& inputs,
                  const std::vector<Tensor>& outputs) {
  const std::vector<Addresses> written(outputs.begin(), outputs.end());
  const auto refuse = [&](size_t output, const char* role, const Port& other) {
    return InvalidArgumentError("output ", Quoted(plan.outputs[output].name), " overlaps ", role,
                                " ", Quoted(other.name), " in memory; give it a buffer of its own");
  };
  for (size_t i = 0; i < written.size(); ++i) {
    for (size_t earlier = 0; earlier < i; ++earlier) {
      if (Overlap(written[i], written[earlier])) return refuse(i, "output", plan.outputs[earlier]);
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto output =
        std::ranges::find_if(written, std::bind_front(Overlap, Addresses(inputs[i])));
    if (output != written.end()) return refuse(output - written.begin(), "input", plan.inputs[i]);
  }
  return {};
}

std::vector<size_t> OverlappedInputs(const std::vector<Tensor>& inputs,
                                     const std::vector<Tensor>& outputs) {
  const std::vector<Addresses> written(outputs.begin(), outputs.end());
  std::vector<size_t> overlapped;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (std::ranges::any_of(written, std::bind_front(Overlap, Addresses(inputs[i]))))
      overlapped.push_back(i);
  }
  return overlapped;
}

}  // namespace detfuse
