// The Driver API: graphs.
#include <algorithm>

#include "sim/driver/tasks.h"

namespace sim {
namespace {

/// `CUDA_MEMSET_NODE_PARAMS`.
struct MemsetParameters {
  uint64_t address, pitch;
  uint32_t value, element_bytes;
  uint64_t width, height;
};

Handle AddNode(Graph& graph, const Handle* after, size_t count, Task task) {
  Graph::Node node{std::move(task), {}, NewHandle()};
  for (size_t i = 0; i < count; ++i) {
    const auto earlier = std::ranges::find(graph.nodes, (&Out(after))[i], &Graph::Node::handle);
    if (after[i] == 0 || earlier == graph.nodes.end() ||
        !node.after.insert(earlier - graph.nodes.begin()).second) {
      Fail(kInvalidValue, "a dependency is not a node of the graph, or is given twice");
    }
  }
  return graph.nodes.emplace_back(std::move(node)).handle;
}

}  // namespace

SIM_API cuGraphCreate(Handle* graph, unsigned flags) {
  return Call([&] {
    if (flags != 0) Fail(kInvalidValue, "the flags of cuGraphCreate must be 0");
    Out(graph) = CurrentContext().graphs.Add();
  });
}

SIM_API cuGraphAddKernelNode_v2(Handle* node, Handle graph, const Handle* after, size_t count,
                                const KernelParameters* parameters) {
  return Call([&] {
    Context& context = CurrentContext();
    Out(node) = AddNode(context.graphs[graph], after, count, KernelTask(context, Out(parameters)));
    context.graphs[graph].nodes.back().is_kernel = true;
  });
}

SIM_API cuGraphAddMemsetNode(Handle* node, Handle graph, const Handle* after, size_t count,
                             const MemsetParameters* parameters, Handle owner) {
  return Call([&] {
    Context& context = CurrentContext();
    if (owner != ThreadState::Get().contexts.back())
      Fail(kInvalidContext, "a memset node must name the current context");
    const MemsetParameters& fill = Out(parameters);
    if (fill.height != 1) Fail(kNotSupported, "2D fills are not simulated");
    Out(node) =
        AddNode(context.graphs[graph], after, count,
                FillTask(context, fill.address, fill.value, fill.element_bytes, fill.width));
  });
}

SIM_API cuGraphInstantiateWithFlags(Handle* executable, Handle graph, uint64_t) {
  return Call([&] {
    Context& context = CurrentContext();
    Out(executable) =
        context.executables.Add(GraphExec{std::make_shared<Graph>(context.graphs[graph]), graph});
  });
}

/// Launches that are already queued keep the old parameters.
SIM_API cuGraphExecKernelNodeSetParams_v2(Handle handle, Handle node,
                                          const KernelParameters* parameters) {
  return Call([&] {
    Context& context = CurrentContext();
    GraphExec& executable = context.executables[handle];
    context.graphs[executable.origin];  // It owns the node.
    if (executable.graph.use_count() > 1)
      executable.graph = std::make_shared<Graph>(*executable.graph);
    std::vector<Graph::Node>& nodes = executable.graph->nodes;
    const auto found = std::ranges::find(nodes, node, &Graph::Node::handle);
    if (found == nodes.end() || !found->is_kernel)
      Fail(kInvalidValue, "not a kernel node of the graph");
    found->task = KernelTask(context, Out(parameters));
  });
}

SIM_API cuGraphInstantiate_v2(Handle* executable, Handle graph, Handle*, char*, size_t) {
  return cuGraphInstantiateWithFlags(executable, graph, 0);
}

/// Nodes can be counted, but not listed.
SIM_API cuGraphGetNodes(Handle graph, Handle* nodes, size_t* count) {
  return Call([&] {
    if (nodes != nullptr) Fail(kNotSupported, "graph nodes cannot be listed in the simulator");
    Out(count) = CurrentContext().graphs[graph].nodes.size();
  });
}

SIM_API cuGraphLaunch(Handle executable, Handle stream) {
  return Call([&] {
    Context& context = CurrentContext();
    context.queue.Enqueue(context.FindStream(stream),
                          [graph = context.executables[executable].graph] {
                            for (const Task& task : graph->Schedule()) task();
                          });
  });
}

SIM_API cuGraphDestroy(Handle graph) {
  return Call([&] { CurrentContext().graphs.Remove(graph); });
}

SIM_API cuGraphExecDestroy(Handle executable) {
  return Call([&] { CurrentContext().executables.Remove(executable); });
}

}  // namespace sim
