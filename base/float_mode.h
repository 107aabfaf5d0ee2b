// A thread's floating-point mode: its rounding, and whether it flushes denormals to zero.
#pragma once

#include <cfenv>

namespace detfuse {

inline femode_t CurrentFloatMode() {
  femode_t mode;
  fegetmode(&mode);
  return mode;
}

/// Puts this thread in a mode, such as `FE_DFL_MODE`, and afterwards back in its own. A thread that
/// is started meanwhile inherits the mode.
class FloatModeScope {
 public:
  explicit FloatModeScope(const femode_t* mode) { fesetmode(mode); }
  ~FloatModeScope() { fesetmode(&own_); }
  FloatModeScope(const FloatModeScope&) = delete;
  FloatModeScope& operator=(const FloatModeScope&) = delete;

 private:
  const femode_t own_ = CurrentFloatMode();
};

}  // namespace detfuse
