// Streams, events and graphs. Work runs only when something waits for it, and then nothing runs
// that it does not depend on, so a missing dependency gives a wrong answer every time.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "sim/error.h"

namespace sim {

using Task = std::function<void()>;

struct Work {
  Task task;
  std::vector<std::shared_ptr<Work>> after;
  bool done = false;
};

struct Graph {
  struct Node {
    Task task;
    std::set<size_t> after;  // Earlier nodes.
    uintptr_t handle = 0;    // Captured nodes have none.
    bool is_kernel = false;
  };

  /// The tasks in a legal order that is as far as it can be from the order of the nodes.
  std::vector<Task> Schedule() const;

  std::vector<Node> nodes;
};

struct GraphExec {
  std::shared_ptr<Graph> graph;
  uintptr_t origin;  // The handle of the graph that it is a copy of.
};

struct Stream;

/// The values of `CUstreamCaptureMode`.
enum CaptureMode : int { kCaptureGlobal, kCaptureThreadLocal, kCaptureRelaxed };

struct Capture {
  /// Invalidates the capture and fails.
  [[noreturn]] void Break(Result code, const std::string& why);

  Graph graph;
  Stream* origin = nullptr;
  CaptureMode mode = kCaptureGlobal;
  std::thread::id thread = std::this_thread::get_id();
  std::string broken_by;  // Empty while the capture is valid.
};

struct Stream {
  bool blocking = true;  // Whether it is ordered with the legacy stream.
  std::shared_ptr<Work> last;
  std::shared_ptr<Capture> capture;
  std::set<size_t> frontier;  // What the next captured node comes after.
};

struct Event {
  using Time = std::chrono::steady_clock::time_point;

  bool timed = true;
  std::shared_ptr<Work> work;
  std::shared_ptr<Time> time;
  bool captured = false;  // Whether it was last recorded in a capture.
  std::weak_ptr<Capture> capture;
  std::set<size_t> frontier;
};

/// The streams of one context.
class Streams {
 public:
  Stream& legacy() { return legacy_; }
  void Add(Stream& stream) { streams_.push_back(&stream); }
  void Remove(Stream& stream);

  void Enqueue(Stream& stream, Task task);
  void Record(Event& event, Stream& stream);
  void WaitFor(const Event& event, Stream& stream);

  /// What must finish for the stream or event to be idle. Fails if it is being captured.
  std::shared_ptr<Work> Pending(Stream& stream);
  static std::shared_ptr<Work> Pending(const Event& event);

  /// Runs `work` and all that it depends on. After a fault the rest is dropped.
  void Finish(const std::shared_ptr<Work>& work);
  void FinishAll();

  void BeginCapture(Stream& stream, CaptureMode mode);
  Graph EndCapture(Stream& stream);
  std::vector<Capture*> captures() const;
  bool CapturesABlockingStream() const;

  /// The first fault of a kernel, which the context keeps for good.
  const std::optional<Error>& fault() const { return fault_; }
  /// Drops the work that has not run.
  void Abandon();

 private:
  Stream legacy_;
  std::vector<Stream*> streams_;
  std::vector<std::shared_ptr<Work>> orphans_;   // The last work of destroyed blocking streams.
  std::vector<std::shared_ptr<Work>> detached_;  // That of the other destroyed streams.
  std::optional<Error> fault_;
};

}  // namespace sim
