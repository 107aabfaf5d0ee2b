// A launch with every expression evaluated.
#pragma once

#include "runtime/cuda/executable.h"

namespace detfuse {

struct KernelCall {
  cu::Function function = nullptr;
  unsigned blocks = 0, threads = 0, shared_bytes = 0;
  Ints arguments;
  std::vector<cu::TensorMap> descriptors;
  std::vector<int> after;  // The earlier calls that must finish first.
  std::string_view step;   // For messages.

  bool operator==(const KernelCall&) const = default;
};

/// Appends the launches of a variant that are not empty, one after the other and the first after
/// the calls in `frontier`. That becomes what must finish for the variant to have finished.
/// Grids and TMA descriptors cover the most that the `counts` can be.
Status AppendCalls(const GpuExecutable& executable, const Step& step, const Variant& variant,
                   const Bindings& bindings, std::vector<int>& frontier,
                   std::vector<KernelCall>& calls, const Intervals& counts = {});

/// Queues them in order.
Status StartCalls(const Driver& driver, const std::vector<KernelCall>& calls, cu::Stream stream);

/// A call in the form that the driver takes.
class NodeParameters : public cu::KernelNodeParameters {
 public:
  explicit NodeParameters(const KernelCall& call);
  NodeParameters(const NodeParameters&) = delete;
  NodeParameters& operator=(const NodeParameters&) = delete;

 private:
  void* pointers_[2];
};

}  // namespace detfuse
