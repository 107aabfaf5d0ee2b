#include "runtime/cuda/stream_mark.h"

namespace detfuse {

StreamMark::~StreamMark() {
  if (!event_) return;
  const Gpu::Scope scope(*gpu_);
  gpu_->driver().cuEventSynchronize(event_);
  gpu_->driver().cuEventDestroy_v2(event_);
}

Status StreamMark::Set(cu::Stream stream) {
  const Driver& driver = gpu_->driver();
  cu::Result result = event_ ? 0 : driver.cuEventCreate(&event_, cu::kEventWithoutTiming);
  if (result == 0) result = driver.cuEventRecord(event_, stream);
  return driver.Check(result, "marking the end of the run");
}

Status StreamMark::Precede(cu::Stream stream) const {
  const Driver& driver = gpu_->driver();
  return driver.Check(event_ ? driver.cuStreamWaitEvent(stream, event_, 0) : 0,
                      "following an earlier run");
}

bool StreamMark::Reached() const { return !event_ || gpu_->driver().cuEventQuery(event_) == 0; }

}  // namespace detfuse
