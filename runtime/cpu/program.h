// What a run on the CPU needs of a plan, in a form that is quick to follow.
#pragma once

#include <functional>

#include "runtime/cpu/dim_program.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/workspace.h"

namespace detfuse {

/// Its lists run parallel to the plan's, with a cell of `dims` in place of each expression.
struct HostProgram {
  using Cell = DimProgram::Cell;
  /// Sizes and strides are known first, then addresses, and then each count.
  enum Round { kSizes, kAddresses, kFirstCount };

  struct Call {
    HostKernel kernel;
    Cell items, arguments;
  };
  struct Calls {
    Cell elements;
    std::vector<std::vector<Call>> variants;
  };
  struct Checks {
    Cell count;
    std::vector<std::pair<Cell, Cell>> requirements;  // The value and the bound of each.
  };

  HostProgram(const Plan& plan, const std::function<HostKernel(const Launch&)>& kernel_of);

  DimProgram dims;
  std::vector<Cell> inputs, outputs, buffers;  // Their addresses.
  std::vector<Cell> shapes;                    // The first extent of each output.
  std::vector<Calls> steps;
  std::vector<Checks> counts;
  std::vector<Lifetime> lifetimes;  // Of the buffers.
  bool guards_addresses = false;    // Whether another address may select another variant.
};

}  // namespace detfuse
