#include "ops/ops.h"

#include <algorithm>

namespace detfuse {

const OpTable& Ops() {
  static const OpTable table = [] {
    OpTable all;
    for (const auto& family : {PointwiseOps(), ViewOps(), WindowOps(), RoiOps()}) {
      for (const OpDef& op : family) all.emplace(op.name, op);
    }
    return all;
  }();
  return table;
}

Status CheckFloat(const Node& operand, std::string_view role, int rank) {
  if (IsFloat(operand.type.dtype) && operand.type.rank() == rank) return {};
  return Invalid("the ", role, " must be floats of rank ", rank, ", not ", operand.type);
}

Status CheckList(const Node& node, const std::string& name, size_t count, int64_t least) {
  const Ints& values = node.get<Ints>(name);
  const auto fits = [&](int64_t value) { return value >= least && value <= kMaxExtent; };
  if (values.size() == count && std::ranges::all_of(values, fits)) return {};
  return Invalid(name, " is ", Bracketed(values), " but must be ", count, " numbers from ", least,
                 " to ", kMaxExtent);
}

}  // namespace detfuse
