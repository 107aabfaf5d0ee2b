// mbarrier, and what goes with it in a cluster of one block.
#include "sim/isa/lanewise.h"

namespace sim {
namespace {

// `act(mbarriers, by, offset, warp)` for each lane.
template <class F>
Action OnMbarrier(Statement& s, size_t operand, F act) {
  return EachLane([act, at = s.AddressAt(operand, s.TakeSpace())](Warp& warp, int lane) {
    act(warp.block->mbarriers(), warp.Now(lane, Use::kWrite), MbarrierOffset(warp, lane, at), warp);
  });
}

Action Arrive(Statement& s, bool ordered) {
  const bool expects = s.Take("expect_tx");
  const Reg state = s.Destination(s[0], kB64);
  const Reg count = s.size() > 2 || expects ? s.Source(s[2], kB32) : s.Constant(1);
  if (s.size() > 2) s.RequireArch(90);
  return OnMbarrier(s, 1, [=](Mbarriers& all, auto by, uint32_t offset, Warp& warp) {
    if (expects) all.Expect(by, offset, warp[count][by.lane]);
    Put<uint64_t>(&warp[state], by.lane,
                  all.Arrive(by, offset, expects ? 1 : warp[count][by.lane], ordered));
  });
}

Action Wait(Statement& s, bool may_suspend, bool ordered) {
  if (may_suspend) s.RequireArch(90);
  const Reg over = s.Destination(s[0], kPred);
  const Reg phase = s.Source(s[2], s.Take("parity") ? kB32 : kB64);
  if (may_suspend && s.size() > 3) s.Source(s[3], kB32);  // For how long.
  s.Converge(Flow::kPoll);
  return OnMbarrier(s, 1, [=](Mbarriers& all, auto by, uint32_t offset, Warp& warp) {
    const bool ready = all.Test(by, offset, warp[phase][by.lane], ordered);
    Put(&warp[over], by.lane, ready);
    warp.polling |= !ready;
  });
}

Action Mbarrier(Statement& s) {
  enum { kArrive, kTest, kTry, kInvalidate, kInit, kExpect, kComplete };
  s.RequireArch(80);
  s.TakeOne({"b64"});
  const bool ordered = s.TakeAny({"relaxed", "release", "acquire"}) != 0;
  s.TakeAny({"cta", "cluster"});
  const int kind =
      s.TakeOne({"arrive", "test_wait", "try_wait", "inval", "init", "expect_tx", "complete_tx"});
  if (kind == kArrive) return Arrive(s, ordered);
  if (kind <= kTry) return Wait(s, kind == kTry, ordered);
  if (kind >= kExpect) s.RequireArch(90);
  const Reg count = kind == kInvalidate ? s.Constant(0) : s.Source(s[1], kB32);
  return OnMbarrier(s, 0, [=](Mbarriers& all, auto by, uint32_t offset, Warp& warp) {
    const int64_t value = warp[count][by.lane];
    if (kind == kInvalidate) return all.Invalidate(by, offset);
    if (kind == kInit) return all.Init(by, offset, value);
    all.Expect(by, offset, kind == kExpect ? value : -value);
  });
}

Action MapAddress(Statement& s) {
  s.RequireArch(90);
  s.TakeSpace();
  const Type type = s.TakeType();
  const Action check = EachLane([rank = s.Source(s[2], kB32)](Warp& warp, int lane) {
    if (warp[rank][lane] != 0)
      FailLane(lane, kIllegalAddress, "the cluster has no block ", warp[rank][lane]);
  });
  return Then(check, Move(s.Destination(s[0], type), s.Source(s[1], type)));
}

}  // namespace

Decoders MbarrierInstructions() { return {{"mbarrier", Mbarrier}, {"mapa", MapAddress}}; }

}  // namespace sim
