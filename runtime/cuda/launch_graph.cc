#include "runtime/cuda/launch_graph.h"

#include <algorithm>

namespace detfuse {

void LaunchGraph::Clear() {
  const Gpu::Scope scope(gpu_);
  if (executable_) gpu_.driver().cuGraphExecDestroy(std::exchange(executable_, nullptr));
  if (graph_) gpu_.driver().cuGraphDestroy(std::exchange(graph_, nullptr));
}

Status LaunchGraph::Build(const std::vector<KernelCall>& calls, Words counters) {
  const Driver& driver = gpu_.driver();
  const auto check = [&](cu::Result result) { return driver.Check(result, "building the graph"); };
  Clear();
  RETURN_IF_ERROR(check(driver.cuGraphCreate(&graph_, 0)));
  std::vector<cu::GraphNode> roots;
  if (counters.count != 0) {
    const cu::MemsetNodeParameters zero{counters.address, 0, 0, sizeof(uint32_t),
                                        counters.count,   1};
    RETURN_IF_ERROR(check(driver.cuGraphAddMemsetNode(&roots.emplace_back(), graph_, nullptr, 0,
                                                      &zero, gpu_.context())));
  }
  nodes_.clear();
  for (const KernelCall& call : calls) {
    std::vector<cu::GraphNode> after = call.after.empty() ? roots : std::vector<cu::GraphNode>();
    for (const int earlier : call.after) after.push_back(nodes_[earlier]);
    const NodeParameters parameters(call);
    RETURN_IF_ERROR(
        driver.Check(driver.cuGraphAddKernelNode_v2(&nodes_.emplace_back(), graph_, after.data(),
                                                    after.size(), &parameters),
                     call.step));
  }
  calls_ = calls;
  counters_ = counters;
  return check(driver.cuGraphInstantiateWithFlags(&executable_, graph_, 0));
}

Status LaunchGraph::Update(const std::vector<KernelCall>& calls) {
  const Driver& driver = gpu_.driver();
  for (size_t i = 0; i < calls.size(); ++i) {
    if (calls[i] == calls_[i]) continue;
    const NodeParameters parameters(calls[i]);
    RETURN_IF_ERROR(
        driver.Check(driver.cuGraphExecKernelNodeSetParams_v2(executable_, nodes_[i], &parameters),
                     calls[i].step));
    calls_[i] = calls[i];
  }
  return {};
}

Status LaunchGraph::Launch(const std::vector<KernelCall>& calls, Words counters,
                           cu::Stream stream) {
  const bool same_order =
      executable_ && counters == counters_ &&
      std::ranges::equal(calls, calls_, {}, &KernelCall::after, &KernelCall::after);
  RETURN_IF_ERROR(same_order ? Update(calls) : Build(calls, counters));
  return gpu_.driver().Check(gpu_.driver().cuGraphLaunch(executable_, stream),
                             "launching the graph");
}

}  // namespace detfuse
