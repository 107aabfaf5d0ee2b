// Values in generated source: literals, or the kernel's arguments.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/str_format.h"
#include "passes/analysis/schedule.h"

namespace detfuse {

class Arguments {
 public:
  /// The IR's text has one NaN, so the source has one too.
  static std::string Float(float value) {
    if (std::isnan(value)) value = NAN;
    return absl::StrFormat("__uint_as_float(0x%08x)", std::bit_cast<uint32_t>(value));
  }
  std::string Long(const Dim& dim) {
    if (dim.constant()) return Cat(dim, "LL");
    const size_t index = std::ranges::find(values_, dim) - values_.begin();
    if (index == values_.size()) values_.push_back(dim);
    return Cat("a.v[", index, "]");
  }
  std::string Longs(const Shape& dims) {
    return Cat("{", Join(dims, ", ", [&](const Dim& dim) { return Long(dim); }), "}");
  }
  std::string Int(const Dim& dim) {
    return dim.constant() ? Cat(dim) : Cat("i32(", Long(dim), ")");
  }
  std::string Pointer(const View& view, bool writes) {
    return Cat("Global<", writes ? "" : "const ", view.dtype, ">(", Long(view.address()), ")");
  }

  /// The strides of an access whose lanes, if it has any, run along `axis`.
  static Shape StridesOf(const Access& access, int axis) {
    Shape strides = access.view.strides;
    if (access.lanes > 1) strides[axis] = 1;
    return strides;
  }

  const std::vector<Dim>& values() const { return values_; }

 private:
  std::vector<Dim> values_;
};

}  // namespace detfuse
