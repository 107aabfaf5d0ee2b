// A run of a resize, a pad or a crop, read from its operand.
#pragma once

#include "codegen/cpu/code.h"

namespace detfuse::cpu {

Value Sample(Code& code, const Access& load, const Run& run);

}  // namespace detfuse::cpu
