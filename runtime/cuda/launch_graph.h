// Replays kernel calls as one CUDA graph.
#pragma once

#include "runtime/cuda/kernel_call.h"

namespace detfuse {

/// 32-bit words of device memory.
struct Words {
  cu::Address address = 0;
  size_t count = 0;

  bool operator==(const Words&) const = default;
};

class LaunchGraph {
 public:
  explicit LaunchGraph(const Gpu& gpu) : gpu_(gpu) {}
  ~LaunchGraph() { Clear(); }
  LaunchGraph(const LaunchGraph&) = delete;
  LaunchGraph& operator=(const LaunchGraph&) = delete;

  /// Queues the calls, after zeroing the `counters`. If they are ordered as
  /// the last were, only the nodes that differ are updated; otherwise the graph is built anew.
  /// The GPU's context must be current.
  Status Launch(const std::vector<KernelCall>& calls, Words counters, cu::Stream stream);

 private:
  Status Build(const std::vector<KernelCall>& calls, Words counters);
  Status Update(const std::vector<KernelCall>& calls);
  void Clear();

  const Gpu& gpu_;
  cu::Graph graph_ = nullptr;
  cu::GraphExec executable_ = nullptr;
  std::vector<cu::GraphNode> nodes_;
  std::vector<KernelCall> calls_;
  Words counters_;
};

}  // namespace detfuse
