// cp.async. A copy moves its data at the last moment allowed: when its own thread waits for it.
#include "sim/isa/lanewise.h"

namespace sim {
namespace {

void Commit(Warp& warp, Mask mask) {
  ForLanes(mask, [&](int lane) { ++warp.open_group[lane]; });
}

/// Completes each lane's committed groups, except for the newest `keep`.
void Wait(Warp& warp, Mask mask, uint64_t keep) {
  Block& block = *warp.block;
  ForLanes(mask, [&](int lane) {
    std::vector<Warp::Copy>& copies = warp.copies[lane];
    auto copy = copies.begin();
    for (; copy != copies.end() && warp.open_group[lane] - copy->group > keep; ++copy) {
      std::byte* to = &block.shared()[copy->offset];
      if (copy->source_bytes != 0) std::memcpy(to, copy->source, copy->source_bytes);
      for (int i = copy->source_bytes; i < copy->bytes; ++i) Poke<uint8_t>(to + i, 0);
      block.races().CompleteCopy(block.races().now(warp.index), copy->offset, copy->bytes);
    }
    copies.erase(copies.begin(), copy);
  });
}

Action Start(Statement& s) {
  const bool only_16 = s.TakeOne({"ca", "cg"}) == 1;
  s.TakeOne({"shared", "shared::cta"});
  s.TakeOne({"global"});
  const Address to = s.AddressAt(0, Space::kShared), from = s.AddressAt(1, Space::kGlobal);
  const uint64_t bytes = s.Immediate(2);
  if (bytes != 16 && (only_16 || (bytes != 4 && bytes != 8))) {
    s.Refuse("cannot copy ", bytes, " bytes");
  }
  const bool has_policy = s.Has("L2::cache_hint");
  if (has_policy) s[s.size() - 1];
  s.Drop({"L2::"});

  // The fourth operand is the count of bytes to read, or a predicate that says to read none.
  const bool sized = s.size() - has_policy > 3;
  const bool by_predicate = sized && s[3].kind == Operand::kRegister && s[3].reg.bits == 1;
  const Reg size = sized ? s.Source(s[3], by_predicate ? kPred : kB32) : s.Constant(bytes);
  if (s.size() - has_policy > 4) s.Refuse("too many operands");

  return [=](Warp& warp, Mask mask) {
    Accessor global(warp, Space::kGlobal, Use::kRead, bytes);
    Accessor shared(warp, Space::kShared, Use::kAsyncWrite, bytes);
    ForLanes(mask, [&](int lane) {
      const uint32_t read = by_predicate ? ~warp[size][lane] & bytes : warp[size][lane];
      if (read > bytes) {
        FailLane(lane, kIllegalInstruction, "cp.async of ", bytes, " bytes has a src-size of ",
                 read);
      }
      const std::byte* source = read ? global.At(lane, from.Generic(warp, lane), read) : nullptr;
      const uint32_t offset =
          shared.At(lane, to.Generic(warp, lane), bytes) - warp.block->shared().data();
      warp.copies[lane].push_back(
          {source, offset, warp.open_group[lane], uint16_t(bytes), uint16_t(read)});
    });
  };
}

Action Copy(Statement& s) {
  s.TakeOne({"async"});
  s.RequireArch(80);
  if (s.Take("bulk")) return BulkCopy(s);
  if (s.Take("commit_group")) return Commit;
  if (s.Take("wait_all")) return Then(Commit, [](Warp& warp, Mask mask) { Wait(warp, mask, 0); });
  if (s.Take("wait_group")) {
    return [keep = s.Immediate(0)](Warp& warp, Mask mask) { Wait(warp, mask, keep); };
  }
  return Start(s);
}

}  // namespace

Decoders AsyncCopyInstructions() { return {{"cp", Copy}}; }

}  // namespace sim
