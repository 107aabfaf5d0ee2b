#include "base/status.h"

namespace detfuse {

std::string Quoted(std::string_view text) {
  constexpr std::string_view kSpecial = "\n\r\t\"'\\", kLetters = "nrt\"'\\";
  std::string quoted = "\"";
  for (const char c : text) {
    const unsigned char byte = c;
    if (const size_t special = kSpecial.find(c); special != kSpecial.npos) {
      quoted += Cat('\\', kLetters[special]);
    } else {
      quoted += byte < ' ' || byte == 0x7f ? Cat('\\', byte / 64, byte / 8 % 8, byte % 8) : Cat(c);
    }
  }
  return quoted + '"';
}

Status Annotate(const Status& status, std::string_view where) {
  if (status.ok()) return status;
  return {status.code(), Cat(where, ": ", status.message())};
}

}  // namespace detfuse
