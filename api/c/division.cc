// The C interface: dividing a whole model. The runtime library leaves this file out.
#include <deque>
#include <span>

#include "api/c/graph.h"
#include "api/c/plan.h"
#include "api/include/detfuse/provider.h"
#include "frontend/onnx/partition.h"
#include "passes/partition.h"

using namespace detfuse;

struct detfuse_division {
  OnnxPartition partition;
  std::deque<detfuse_graph> graphs;
  std::vector<detfuse_part> parts;
};

namespace {

Status PartitionFor(Host host, const void* bytes, size_t size,
                    const detfuse_division_options* given, detfuse_division** division) {
  ASSIGN_OR_RETURN(const auto options, ReadOptions(given));
  LoadOptions load;
  for (const detfuse_file* file = options.files; file && file->name; ++file) {
    if (!file->bytes) return InvalidArgumentError("the bytes of ", Quoted(file->name), " are null");
    load.files[file->name] = {static_cast<const char*>(file->bytes), file->size};
  }
  auto made = std::make_unique<detfuse_division>();
  ASSIGN_OR_RETURN(
      made->partition,
      PartitionOnnx({static_cast<const char*>(bytes), size}, FolderOrNone(options.folder), load,
                    {Strings(options.exclude), options.greedy != 0, host, options.counts != 0}));
  for (OnnxPart& part : made->partition.parts) {
    detfuse_graph& graph = made->graphs.emplace_back();
    graph.graph = std::move(part.graph);
    made->parts.push_back({&graph, part.nodes.data(), part.nodes.size()});
  }
  *division = made.release();
  return {};
}

}  // namespace

detfuse_status* detfuse_divide(const void* bytes, size_t size,
                               const detfuse_division_options* given, detfuse_division** division) {
  return Guard(__func__, {bytes, Result(division)},
               [&] { return PartitionFor(Host::kAny, bytes, size, given, division); });
}

detfuse_status* detfuse_divide_for_onnxruntime(const void* bytes, size_t size,
                                               const detfuse_division_options* given,
                                               int32_t device, detfuse_division** division) {
  return Guard(__func__, {bytes, Result(division)}, [&]() -> Status {
    if (device != DETFUSE_CPU && device != DETFUSE_CUDA)
      return InvalidArgumentError("the device must be DETFUSE_CPU or DETFUSE_CUDA");
    return PartitionFor(device == DETFUSE_CPU ? Host::kOnnxRuntimeOnCpu : Host::kOnnxRuntimeOnGpu,
                        bytes, size, given, division);
  });
}

detfuse_status* detfuse_division_guard(const detfuse_division* division, size_t index,
                                       detfuse_plan** guard) {
  return Guard(__func__, {division, Result(guard)}, [&]() -> Status {
    if (index >= division->parts.size()) return InvalidArgumentError("there is no part ", index);
    Plan plan;
    plan.inputs = division->graphs[index].graph.InputPorts();
    plan.requirements = division->partition.parts[index].guards;
    *guard = new detfuse_plan({plan}, /*on_cpu=*/true, {}, "");
    return {};
  });
}

const detfuse_part* detfuse_division_part(const detfuse_division* division, size_t index) {
  return division && index < division->parts.size() ? &division->parts[index] : nullptr;
}

const char* detfuse_division_reason(const detfuse_division* division, size_t index) {
  return division && index < division->partition.left.size()
             ? division->partition.left[index].c_str()
             : nullptr;
}

void detfuse_division_release(detfuse_division* division) { delete division; }

detfuse_status* detfuse_assign_stages(detfuse_vertex* given, size_t count) {
  return Guard(__func__, {count == 0 ? "" : static_cast<const void*>(given)}, [&]() -> Status {
    std::vector<Vertex> vertices;
    for (const detfuse_vertex& vertex : std::span(given, count)) {
      const size_t place = vertices.size();
      if (vertex.role < DETFUSE_HOST || vertex.role > DETFUSE_HEAVY)
        return InvalidArgumentError("vertex ", place, ": there is no role ", vertex.role);
      if (vertex.operand_count > 0 && vertex.operands == nullptr)
        return InvalidArgumentError("vertex ", place, ": its operands are null");
      std::vector<size_t> operands(vertex.operands, vertex.operands + vertex.operand_count);
      if (std::ranges::any_of(operands, [&](size_t operand) { return operand >= place; }))
        return InvalidArgumentError("vertex ", place, ": an operand is no earlier vertex");
      vertices.push_back({static_cast<Role>(vertex.role), std::move(operands)});
    }
    AssignLevels(vertices);
    for (size_t i = 0; i < count; ++i) {
      given[i].stage = vertices[i].level;
      given[i].inside = vertices[i].inside;
    }
    return {};
  });
}
