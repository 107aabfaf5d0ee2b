// `--strides`: a caller's odd layout, which a `.npy` file cannot hold.
#pragma once

#include "runtime/port.h"

namespace detfuse {

/// In elements. The first element lies `offset` past an aligned address.
struct Placement {
  Ints strides;
  int64_t offset = 0;
};

/// By the name of an input or output.
using Placements = std::map<std::string, Placement>;

/// `64,1,16,4+1`.
StatusOr<Placement> ParsePlacement(const std::string& text);
std::string ToString(const Placement& placement);

/// Each must name a port, and have a stride for each of its axes.
Status CheckPlacements(const Placements& placements, const std::vector<Port>& inputs,
                       const std::vector<Port>& outputs);

/// Moves the tensors that have a placement into memory that starts as NaN. If `fenced`, it moves
/// the others too, and each ends as near a page that faults as its alignment allows.
Status Place(std::vector<Tensor>& tensors, const std::vector<Port>& ports,
             const Placements& placements, bool fenced, bool keep_elements);

}  // namespace detfuse
