// Pasting an instance's mask into its box.
#pragma once

#include "ops/ops.h"

namespace detfuse::op {

inline constexpr OpId kPasteMasks("paste_masks");

}  // namespace detfuse::op
