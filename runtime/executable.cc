#include "runtime/executable.h"

#include "base/stopwatch.h"

namespace detfuse {

StatusOr<double> TimeOnHost(const Work& work) {
  const Stopwatch stopwatch;
  RETURN_IF_ERROR(work());
  return stopwatch.Milliseconds();
}

}  // namespace detfuse
