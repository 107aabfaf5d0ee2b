#include "sim/machine/traffic.h"

#include <algorithm>
#include <array>
#include <set>

#include "sim/machine/memory.h"

namespace sim {
namespace {

constexpr uint32_t kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

void CountSectors(std::span<const Touch> touches, Tally& tally) {
  std::set<uint64_t> sectors, starts;
  uint64_t bytes = 0;
  for (const Touch& touch : touches) {
    sectors.insert(touch.address / kSectorBytes);
    if (starts.insert(touch.address).second) bytes += touch.bytes;
  }
  tally.cost += sectors.size();
  tally.least += (bytes + kSectorBytes - 1) / kSectorBytes;
}

// Neighbouring lanes are served together, up to 128 bytes of them. That takes a pass for each word
// that they need from their busiest bank.
void CountPasses(std::span<const Touch> touches, Tally& tally) {
  const int together = kBanks * kBankBytes / std::max(touches[0].bytes, kBankBytes);
  std::map<int, std::set<uint64_t>> words;
  for (const Touch& touch : touches) {
    for (uint32_t byte = 0; byte < touch.bytes; byte += kBankBytes)
      words[touch.lane / together].insert((touch.address + byte) / kBankBytes);
  }
  for (const auto& [group, needed] : words) {
    std::array<int, kBanks> banks{};
    for (const uint64_t word : needed) ++banks[word % kBanks];
    tally.cost += std::ranges::max(banks);
    ++tally.least;
  }
}

}  // namespace

void CountRequest(std::span<const Touch> touches, int line, bool writes, Traffic& traffic) {
  const bool shared = touches[0].address - kSharedWindow < kWindowBytes;
  if (!shared && touches[0].address < kGlobalWindow) return;
  Tally& tally = traffic[{line, shared, writes}];
  ++tally.requests;
  shared ? CountPasses(touches, tally) : CountSectors(touches, tally);
}

}  // namespace sim
