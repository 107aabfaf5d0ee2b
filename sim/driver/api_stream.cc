// The Driver API: streams, events and capture.
#include "sim/driver/context.h"

namespace sim {
namespace {

constexpr unsigned kStreamNonBlocking = 1, kEventDisableTiming = 2;

/// Unfinished work is reported once as not ready, and then run, so that a polling loop ends.
void Query(Context& context, const std::shared_ptr<Work>& work) {
  if (!work || work->done) return;
  context.queue.Finish(work);
  Fail(kNotReady, "the work has not finished");
}

CaptureMode CheckMode(int mode) {
  if (mode < kCaptureGlobal || mode > kCaptureRelaxed) Fail(kInvalidValue, "unknown capture mode");
  return CaptureMode(mode);
}

}  // namespace

SIM_API cuStreamCreate(Handle* handle, unsigned flags) {
  return Call([&] {
    Context& context = CurrentContext();
    if (flags > kStreamNonBlocking) Fail(kInvalidValue, "unknown stream flags ", flags);
    Stream& stream = context.streams[Out(handle) = context.streams.Add()];
    stream.blocking = flags != kStreamNonBlocking;
    context.queue.Add(stream);
  });
}

SIM_API cuStreamCreateWithPriority(Handle* handle, unsigned flags, int) {
  return cuStreamCreate(handle, flags);
}

SIM_API cuStreamDestroy_v2(Handle stream) {
  return Call([&] {
    Context& context = CurrentContext();
    context.queue.Remove(context.streams[stream]);
    context.streams.Remove(stream);
  });
}

SIM_API cuStreamGetCtx(Handle stream, Handle* owner) {
  return Call([&] {
    for (const auto& [handle, context] : Driver::Get().contexts) {
      if (!context.streams.items.contains(stream)) continue;
      Out(owner) = handle;
      return;
    }
    CurrentContext(true).FindStream(stream);
    Out(owner) = ThreadState::Get().contexts.back();
  });
}

SIM_API cuStreamSynchronize(Handle stream) {
  return Call([&] {
    Context& context = CurrentContext();
    const std::shared_ptr<Work> work = context.queue.Pending(context.FindStream(stream));
    RequireNoCapture("synchronising a stream");
    context.Wait(work);
  });
}

SIM_API cuStreamQuery(Handle stream) {
  return Call([&] {
    Context& context = CurrentContext();
    Query(context, context.queue.Pending(context.FindStream(stream)));
  });
}

SIM_API cuStreamWaitEvent(Handle stream, Handle event, unsigned flags) {
  return Call([&] {
    Context& context = CurrentContext();
    if (flags != 0) Fail(kNotSupported, "external event waits are not simulated");
    context.queue.WaitFor(context.events[event], context.FindStream(stream));
  });
}

SIM_API cuEventCreate(Handle* event, unsigned flags) {
  return Call([&] {
    Context& context = CurrentContext();
    context.events[Out(event) = context.events.Add()].timed = (flags & kEventDisableTiming) == 0;
  });
}

SIM_API cuEventDestroy_v2(Handle event) {
  return Call([&] { CurrentContext().events.Remove(event); });
}

SIM_API cuEventRecord(Handle event, Handle stream) {
  return Call([&] {
    Context& context = CurrentContext();
    context.queue.Record(context.events[event], context.FindStream(stream));
  });
}

SIM_API cuEventSynchronize(Handle event) {
  return Call([&] {
    Context& context = CurrentContext();
    const std::shared_ptr<Work> work = Streams::Pending(context.events[event]);
    RequireNoCapture("synchronising an event");
    context.Wait(work);
  });
}

SIM_API cuEventQuery(Handle event) {
  return Call([&] {
    Context& context = CurrentContext();
    const std::shared_ptr<Work> work = Streams::Pending(context.events[event]);
    RequireNoCapture("querying an event");
    Query(context, work);
  });
}

/// The host's time between the two, which says nothing of a GPU's speed.
SIM_API cuEventElapsedTime(float* milliseconds, Handle start, Handle end) {
  return Call([&] {
    Context& context = CurrentContext();
    const auto time = [&](Handle handle) {
      const Event& event = context.events[handle];
      const std::shared_ptr<Work> work = Streams::Pending(event);
      if (!work || !event.timed) Fail(kInvalidHandle, "the event is untimed or was not recorded");
      if (!work->done) Fail(kNotReady, "the event has not been synchronised");
      return *event.time;
    };
    Out(milliseconds) = std::chrono::duration<float, std::milli>(time(end) - time(start)).count();
  });
}

SIM_API cuEventElapsedTime_v2(float* milliseconds, Handle start, Handle end) {
  return cuEventElapsedTime(milliseconds, start, end);
}

SIM_API cuStreamBeginCapture_v2(Handle stream, int mode) {
  return Call([&] {
    Context& context = CurrentContext();
    context.queue.BeginCapture(context.FindStream(stream), CheckMode(mode));
  });
}

SIM_API cuStreamEndCapture(Handle stream, Handle* graph) {
  return Call([&] {
    Context& context = CurrentContext();
    Out(graph) = 0;
    *graph = context.graphs.Add(context.queue.EndCapture(context.FindStream(stream)));
  });
}

SIM_API cuStreamIsCapturing(Handle stream, int* status) {
  return Call([&] {
    enum { kNone, kActive, kInvalidated };
    Context& context = CurrentContext();
    const Stream& asked = context.FindStream(stream);
    if (&asked == &context.queue.legacy() && context.queue.CapturesABlockingStream())
      Fail(kCaptureImplicit, "asking the legacy stream while a blocking stream is being captured");
    const Capture* capture = asked.capture.get();
    Out(status) = !capture ? kNone : capture->broken_by.empty() ? kActive : kInvalidated;
  });
}

SIM_API cuThreadExchangeStreamCaptureMode(int* mode) {
  return Call(
      [&] { *mode = std::exchange(ThreadState::Get().capture_mode, CheckMode(Out(mode))); });
}

}  // namespace sim
