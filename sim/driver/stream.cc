#include "sim/driver/stream.h"

#include <algorithm>

namespace sim {
namespace {

void RequireValid(const Capture& capture) {
  if (capture.broken_by.empty()) return;
  Fail(kCaptureInvalidated, "the capture was invalidated earlier: ", capture.broken_by);
}

bool IsDone(const std::shared_ptr<Work>& work) { return !work || work->done; }

}  // namespace

std::vector<Task> Graph::Schedule() const {
  std::vector<std::vector<size_t>> followers(nodes.size());
  std::vector<size_t> waiting(nodes.size());
  std::set<size_t, std::greater<>> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const size_t earlier : nodes[i].after) followers[earlier].push_back(i);
    waiting[i] = nodes[i].after.size();
    if (waiting[i] == 0) ready.insert(i);
  }
  std::vector<Task> tasks;
  while (!ready.empty()) {
    const size_t latest = ready.extract(ready.begin()).value();
    tasks.push_back(nodes[latest].task);
    for (const size_t follower : followers[latest]) {
      if (--waiting[follower] == 0) ready.insert(follower);
    }
  }
  return tasks;
}

void Capture::Break(Result code, const std::string& why) {
  if (broken_by.empty()) broken_by = why;
  Fail(code, why);
}

void Streams::Remove(Stream& stream) {
  if (stream.capture) stream.capture->Break(kCaptureUnsupported, "destroying a capturing stream");
  std::vector<std::shared_ptr<Work>>& kept = stream.blocking ? orphans_ : detached_;
  std::erase_if(kept, IsDone);
  kept.push_back(stream.last);
  std::erase(streams_, &stream);
}

void Streams::Enqueue(Stream& stream, Task task) {
  if (stream.capture) {
    RequireValid(*stream.capture);
    std::vector<Graph::Node>& nodes = stream.capture->graph.nodes;
    nodes.push_back({std::move(task), stream.frontier});
    stream.frontier = {nodes.size() - 1};
    return;
  }
  auto work = std::make_shared<Work>(Work{std::move(task), {stream.last}});
  if (&stream == &legacy_) {
    for (const Stream* other : streams_) {
      if (!other->blocking) continue;
      if (other->capture) {
        other->capture->Break(kCaptureImplicit,
                              "using the legacy stream while a blocking stream is being captured");
      }
      work->after.push_back(other->last);
    }
    work->after.insert(work->after.end(), orphans_.begin(), orphans_.end());
  } else if (stream.blocking) {
    work->after.push_back(legacy_.last);
  }
  stream.last = std::move(work);
}

void Streams::Record(Event& event, Stream& stream) {
  if (stream.capture) {
    RequireValid(*stream.capture);
    event.frontier = stream.frontier;
  } else {
    auto time = std::make_shared<Event::Time>();
    Enqueue(stream, [time] { *time = std::chrono::steady_clock::now(); });
    event.work = stream.last;
    event.time = time;
  }
  event.captured = stream.capture != nullptr;
  event.capture = stream.capture;
}

void Streams::WaitFor(const Event& event, Stream& stream) {
  if (!event.captured) {
    if (!event.work) return;
    if (stream.capture) {
      stream.capture->Break(kCaptureIsolation, "waiting for an event from outside the capture");
    }
    Enqueue(stream, nullptr);
    stream.last->after.push_back(event.work);
    return;
  }
  const std::shared_ptr<Capture> capture = event.capture.lock();
  if (!capture) Fail(kInvalidValue, "the event was recorded in a capture that has ended");
  RequireValid(*capture);
  if (&stream == &legacy_) capture->Break(kCaptureImplicit, "the legacy stream cannot be captured");
  if (stream.capture && stream.capture != capture) {
    stream.capture->Break(kCaptureMerge, "waiting for an event from another capture");
  }
  stream.capture = capture;
  stream.frontier.insert(event.frontier.begin(), event.frontier.end());
}

std::shared_ptr<Work> Streams::Pending(Stream& stream) {
  if (stream.capture) {
    stream.capture->Break(kCaptureUnsupported,
                          "synchronising or querying a stream that is being captured");
  }
  if (&stream != &legacy_) return stream.last;
  Enqueue(legacy_, nullptr);  // It waits for the blocking streams too.
  if (std::ranges::all_of(legacy_.last->after, IsDone)) Finish(legacy_.last);
  return legacy_.last;
}

std::shared_ptr<Work> Streams::Pending(const Event& event) {
  if (!event.captured) return event.work;
  const std::string why = "synchronising or querying an event that was recorded in a capture";
  if (const std::shared_ptr<Capture> capture = event.capture.lock()) {
    capture->Break(kCapturedEvent, why);
  }
  Fail(kCapturedEvent, why);
}

void Streams::Finish(const std::shared_ptr<Work>& work) {
  std::vector<std::shared_ptr<Work>> stack = {work};
  while (!stack.empty()) {
    Work* top = stack.back().get();
    if (top != nullptr && !top->after.empty()) {
      stack.push_back(std::move(top->after.back()));
      top->after.pop_back();
      continue;
    }
    if (top != nullptr) {
      const Task task = std::exchange(top->task, nullptr);
      top->done = true;
      try {
        if (task && !fault_) task();
      } catch (const Error& error) {
        fault_ = error;
      } catch (const std::exception& error) {
        fault_ = Error(kLaunchFailed, Cat("the host could not run the work: ", error.what()));
      }
    }
    stack.pop_back();
  }
}

void Streams::FinishAll() {
  for (auto stream = streams_.rbegin(); stream != streams_.rend(); ++stream)
    Finish((*stream)->last);
  for (const auto& work : std::exchange(detached_, {})) Finish(work);
  for (const auto& work : std::exchange(orphans_, {})) Finish(work);
  Finish(legacy_.last);
}

void Streams::Abandon() {
  fault_ = Error(kContextIsDestroyed, "the context was destroyed");
  FinishAll();
}

void Streams::BeginCapture(Stream& stream, CaptureMode mode) {
  if (&stream == &legacy_) Fail(kCaptureUnsupported, "the legacy stream cannot be captured");
  if (stream.capture) Fail(kIllegalState, "the stream is already being captured");
  stream.capture = std::make_shared<Capture>();
  stream.capture->origin = &stream;
  stream.capture->mode = mode;
}

Graph Streams::EndCapture(Stream& stream) {
  const std::shared_ptr<Capture> capture = stream.capture;
  if (!capture) Fail(kIllegalState, "the stream is not being captured");
  if (capture->origin != &stream) {
    capture->Break(kCaptureUnmatched, "ending a capture on a stream that did not begin it");
  }
  if (capture->mode != kCaptureRelaxed && capture->thread != std::this_thread::get_id()) {
    Fail(kCaptureWrongThread, "ending a capture on a thread that did not begin it");
  }
  std::set<size_t> joined = stream.frontier;
  for (Stream* member : streams_) {
    if (member->capture != capture) continue;
    member->capture = nullptr;
    member->frontier.clear();
  }
  RequireValid(*capture);
  for (size_t i = capture->graph.nodes.size(); i-- > 0;) {
    if (!joined.contains(i)) Fail(kCaptureUnjoined, "a forked stream was not joined to the origin");
    joined.insert(capture->graph.nodes[i].after.begin(), capture->graph.nodes[i].after.end());
  }
  return std::move(capture->graph);
}

bool Streams::CapturesABlockingStream() const {
  return std::ranges::any_of(streams_,
                             [](const Stream* it) { return it->blocking && it->capture; });
}

std::vector<Capture*> Streams::captures() const {
  std::vector<Capture*> captures;
  for (const Stream* stream : streams_) {
    if (stream->capture) captures.push_back(stream->capture.get());
  }
  return captures;
}

}  // namespace sim
