// The element types. Device code includes this too, so it includes nothing.
#pragma once

namespace detfuse {

enum class DType { kF32, kF16, kBF16, kI32, kI64, kI8, kU8, kBool };

}  // namespace detfuse
