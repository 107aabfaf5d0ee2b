// What device code gets from the driver: printf, assert and the clock.
#include <cstdio>

#include "sim/isa/lanewise.h"

namespace sim {
namespace {

template <class T>
T Read(Warp& warp, int lane, uint64_t address) {
  return Peek<T>(
      Accessor(warp, Space::kGeneric, Use::kRead, sizeof(T)).At(lane, address, sizeof(T)));
}

std::string ReadString(Warp& warp, int lane, uint64_t address) {
  std::string text;
  while (const char c = Read<char>(warp, lane, address++)) text += c;
  return text;
}

template <class T>
std::string Format(const std::string& specifier, T value) {
  std::string text(std::max(std::snprintf(nullptr, 0, specifier.c_str(), value), 0), '\0');
  std::snprintf(text.data(), text.size() + 1, specifier.c_str(), value);
  return text;
}

/// `arguments` points to the promoted values, each at its natural alignment. Returns their count.
int Print(Warp& warp, int lane, const std::string& format, uint64_t arguments) {
  int count = 0;
  const auto next = [&]<class T>(T) {
    ++count;
    arguments = (arguments + 2 * sizeof(T) - 1) & -sizeof(T);
    return Read<T>(warp, lane, arguments - sizeof(T));
  };
  std::string text;
  for (size_t i = 0; i < format.size(); ++i) {
    const size_t flags_end = format.find_first_not_of("#-+ .0123456789", i + 1);
    const size_t end = format.find_first_not_of("hlz", flags_end);
    if (format[i] != '%' || end == format.npos) {
      text += format[i];
      continue;
    }
    const char conversion = format[end];
    const std::string flags = format.substr(i, flags_end - i);
    const auto among = [&](std::string_view set) { return set.find(conversion) != set.npos; };
    if (among("eEfFgGaA")) {
      text += Format(flags + conversion, std::bit_cast<double>(next(uint64_t{})));
    } else if (conversion == 's') {
      text += Format(flags + conversion, ReadString(warp, lane, next(uint64_t{})).c_str());
    } else if (conversion == 'p') {
      text += Cat(Hex{next(uint64_t{})});
    } else if (among("diouxX") && end > flags_end && format[flags_end] != 'h') {
      text += Format(flags + "ll" + conversion, static_cast<long long>(next(uint64_t{})));
    } else if (among("cdiouxX")) {
      text += Format(flags + conversion, next(uint32_t{}));
    } else {
      text += conversion;
    }
    i = end;
  }
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
  return count;
}

}  // namespace

Action SystemCall(std::string_view name, const std::vector<uint64_t>& addresses) {
  if (name == "vprintf" && addresses.size() == 3) {
    return [addresses](Warp& warp, Mask mask) {
      ForLanes(mask, [&](int lane) {
        const std::string format = ReadString(warp, lane, Read<uint64_t>(warp, lane, addresses[0]));
        const int count = Print(warp, lane, format, Read<uint64_t>(warp, lane, addresses[1]));
        Poke(Accessor(warp, Space::kGeneric, Use::kWrite, 4).At(lane, addresses[2], 4), count);
      });
    };
  }
  if (name == "__assertfail" && addresses.size() == 5) {
    return [addresses](Warp& warp, Mask mask) {
      const int lane = std::countr_zero(mask);
      const auto text = [&](int i) {
        return ReadString(warp, lane, Read<uint64_t>(warp, lane, addresses[i]));
      };
      FailLane(lane, kAssert, "assertion `", text(0), "` failed at ", text(1), ":",
               Read<uint32_t>(warp, lane, addresses[2]));
    };
  }
  return nullptr;
}

Action ReadClock(Reg destination) {
  return [destination](Warp& warp, Mask mask) {
    ForLanes(mask, [&](int lane) {
      const uint64_t now = warp.block->steps();
      warp[destination][lane] = now;
      if (destination.bits == 64) warp[destination.high()][lane] = now >> 32;
    });
  };
}

}  // namespace sim
