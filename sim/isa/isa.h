// The instruction set, one family to a file. A decoder checks a statement once, at load, and
// returns the closure that runs it. To add an instruction, add a row to its family's table.
#pragma once

#include <map>
#include <string_view>

#include "sim/machine/kernel.h"

namespace sim {

class Statement;
using Decoder = Action (*)(Statement&);
using Decoders = std::map<std::string_view, Decoder>;

Decoders AsyncCopyInstructions();
Decoders BitInstructions();
Decoders CompareInstructions();
Decoders ConvertInstructions();
Decoders FloatInstructions();
Decoders IntegerInstructions();
Decoders LoadStoreInstructions();
Decoders MatrixInstructions();
Decoders MbarrierInstructions();
Decoders SyncInstructions();
Decoders WarpgroupInstructions();

/// The rest of a `cp.async.bulk`.
Action BulkCopy(Statement& statement);

/// Makes each instruction that names a register of a wgmma check that the wgmma is done with it.
void WatchWgmmaRegisters(Kernel& kernel);

/// A function that the driver supplies, given the generic addresses of its parameters and then
/// its results. Null if there is none of that name.
Action SystemCall(std::string_view name, const std::vector<uint64_t>& addresses);

/// Reads the count of instructions that the block has run, which stands in for time.
Action ReadClock(Reg destination);

}  // namespace sim
