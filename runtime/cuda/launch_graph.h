// Replays kernel calls as one CUDA graph.
#pragma once

#include "runtime/cuda/kernel_call.h"

namespace detfuse {

class LaunchGraph {
 public:
  explicit LaunchGraph(const Gpu& gpu) : gpu_(gpu) {}
  ~LaunchGraph() { Clear(); }
  LaunchGraph(const LaunchGraph&) = delete;
  LaunchGraph& operator=(const LaunchGraph&) = delete;

  /// Queues the calls, after zeroing the word at `counter` unless that is 0. If they are ordered as
  /// the last were, only the nodes that differ are updated; otherwise the graph is built anew.
  /// The GPU's context must be current.
  Status Launch(const std::vector<KernelCall>& calls, cu::Address counter, cu::Stream stream);

 private:
  Status Build(const std::vector<KernelCall>& calls, cu::Address counter);
  Status Update(const std::vector<KernelCall>& calls);
  void Clear();

  const Gpu& gpu_;
  cu::Graph graph_ = nullptr;
  cu::GraphExec executable_ = nullptr;
  std::vector<cu::GraphNode> nodes_;
  std::vector<KernelCall> calls_;
  cu::Address counter_ = 0;
};

}  // namespace detfuse
