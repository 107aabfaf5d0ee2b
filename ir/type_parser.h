// Reads types and their symbolic extents.
#pragma once

#include "ir/lexer.h"
#include "runtime/port.h"

namespace detfuse {

StatusOr<Dim> ParseExtent(Lexer& lexer);

/// `n,3,(h+1)/2]`: the extents of a shape whose `[` has been read.
StatusOr<Shape> ParseExtents(Lexer& lexer);

/// `f16[n,64,h,w] channels_last`.
StatusOr<Type> ParseType(Lexer& lexer);

}  // namespace detfuse
