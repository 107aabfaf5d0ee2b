// The work that a stream and a graph can both hold. Each is checked as it is made.
#pragma once

#include "sim/driver/context.h"

namespace sim {

/// The start of `CUDA_KERNEL_NODE_PARAMS`.
struct KernelParameters {
  Handle function;
  Dim3 grid, block;
  uint32_t shared_bytes;
  void **arguments, **extra;
};

Task KernelTask(Context& context, const KernelParameters& parameters);
Task FillTask(Context& context, uint64_t to, uint32_t value, uint32_t element_bytes, size_t count);

}  // namespace sim
