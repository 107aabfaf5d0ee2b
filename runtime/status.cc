#include "runtime/status.h"

#include "absl/strings/escaping.h"

namespace detfuse {

std::string Quoted(std::string_view text) {
  return Cat('"', absl::Utf8SafeCEscape({text.data(), text.size()}), '"');
}

Status Annotate(const Status& status, std::string_view where) {
  if (status.ok()) return status;
  return {status.code(), Cat(where, ": ", status.message())};
}

}  // namespace detfuse
