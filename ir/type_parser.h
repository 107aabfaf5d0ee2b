// Reads types and their symbolic extents.
#pragma once

#include "ir/lexer.h"
#include "runtime/port.h"

namespace detfuse {

StatusOr<Dim> ParseExtent(Lexer& lexer);

/// `f16[n,64,h,w] channels_last`.
StatusOr<Type> ParseType(Lexer& lexer);
/// The same, from a text that holds nothing else.
StatusOr<Type> ParseType(std::string_view text);

}  // namespace detfuse
