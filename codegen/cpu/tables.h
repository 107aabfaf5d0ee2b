// A quantiser that follows from one 8-bit value alone is a table of 256 entries, which the
// interpreter fills. So an activation between two quantisers costs the same whatever it is.
#pragma once

#include "codegen/cpu/code.h"

namespace detfuse::cpu {

/// An operand of a node.
struct Use {
  const Node* user;
  int operand;

  const Node* value() const { return user->operands[operand]; }
};

/// For each such quantiser of a section, a use of that value in the section.
NodeMap<Use> FindTables(const Section& section);

/// The value of `quantize` where `index`, which is its use's, is `wide`.
Value LookUp(Code& code, const Node& quantize, const Node& index, const Value& wide);

}  // namespace detfuse::cpu
