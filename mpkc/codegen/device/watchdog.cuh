// Bounds every wait. One thread of each SM watches which command the SM is at. If that stays the same for too long, it
// leaves a record and tells the waits to give up. They carry on with whatever they have, so the kernel reaches the end
// of the step and returns normally; a trap would cost the process its CUDA context. The waits themselves stay a few
// instructions long, which keeps a layer's code in the instruction cache.
#pragma once
#include "context.cuh"

// What an SM was waiting for. `Fault` in runtime_loader/cuda/faults.py has the same numbers.
enum Fault : u32 { kEventFault = 1, kTagsFault = 2, kRingFault = 4 };

// Waits for the ring give up last, because the ring has to keep its protocol while a stuck task gives up.
enum Abandon : u32 { kNothing, kOtherSms, kRingToo };

MPKC_INLINE bool abandoned(Abandon level) { return ptx::load_shared_acquire(&control().abandon) >= level; }

MPKC_INLINE u32 any_sm_gave_up(const Launch& launch) {
  return kRanks == 1 ? load_word(&launch.own.status->gave_up) : load_system_word(&launch.own.status->gave_up);
}

MPKC_INLINE void tell_all_sms_to_give_up(const Launch& launch) {
  if constexpr (kRanks == 1) {
    ptx::increment_release(&launch.own.status->gave_up);
  } else {
#pragma unroll
    for (u32 rank = 0; rank < kRanks; ++rank) store_system_word(&launch.peers[rank].status->gave_up, 1);
    ptx::fence_system();
  }
}

// `describe(place)` gives the record for a value of `Control::place`.
template <class Describe>
MPKC_INLINE void watch(const Launch& launch, Describe describe) {
  // The kernel ends only when this thread wakes, and a function may be done in microseconds.
  constexpr u32 kLookEveryNs = 20000, kNapNs = kIsFunction ? 100 : kLookEveryNs;
  // A longer gap between two looks means that another process had the GPU, and that time does not count.
  constexpr u32 kLongestGapNs = 200000;

  u32 place = 0, progress = 0, looked_at = ptx::nanoseconds(), level = kNothing;
  u64 stuck_ns = 0;
  while (level < kRingToo) {
#pragma unroll 1
    for (u32 slept = 0; slept < kLookEveryNs; slept += kNapNs) {
      ptx::sleep(kNapNs);
      if (ptx::load_shared_acquire(&control().place) == Control::kFinished) return;
    }
    const u32 now = ptx::nanoseconds();
    const u32 new_place = ptx::load_shared_acquire(&control().place);
    const u32 new_progress = ptx::load_shared_acquire(&control().progress);
    stuck_ns = new_place == place && new_progress == progress ? stuck_ns + smaller(now - looked_at, kLongestGapNs) : 0;
    place = new_place, progress = new_progress, looked_at = now;
    const bool gives_up = stuck_ns > launch.patience_us * u64(1000) || (level == kNothing && any_sm_gave_up(launch));
    if (!gives_up || place == Control::kFinished) continue;

    FaultRecord record = describe(place);
    record.step = progress & ~Control::kStopped;
    if (level == kOtherSms) record.fault = kRingFault;
    launch.own.status->records[ptx::block()] = record;
    // The flag is out before any garbage is, so no SM hands the host a token that was computed from garbage.
    tell_all_sms_to_give_up(launch);
    if constexpr (kIsFunction) store_system_word(launch.results, 1);
    ptx::store_shared_release(&control().abandon, ++level);
    stuck_ns = 0;
  }
}
