// Events, and the commands that name them. mpkc/ir/tables.py defines the words.
#pragma once
#include "watchdog.cuh"

enum Opcode : u32 { kSkip, kRun, kWaitCurrent, kWaitPrevious, kWaitLast, kSignal, kEndSegment };

struct alignas(16) Command {
  u32 opcode, a, b, c;

  // The stage that it runs, signals for or waits before; and for a wait, the stage that signals.
  MPKC_INLINE u32 stage() const { return a & 0xffff; }
  MPKC_INLINE u32 awaited_stage() const { return a >> 16; }

  MPKC_INLINE u32 counter(u32 iteration) const {
    return opcode == kWaitLast ? b : b + iteration - (opcode == kWaitPrevious);
  }
};

// A counter only rises, by its event's arrivals in each step. Where there are several ranks, a flag for each follows
// it: the number of steps in which that rank's own counter has been completed.
constexpr u32 kCounterWords = kRanks == 1 ? 1 : 1 + kRanks;

MPKC_INLINE bool is_collective_wait(const Command& wait) { return kRanks > 1 && wait.c == 0; }

// For a collective event, this waits only for one rank's part in it.
MPKC_INLINE void wait_for_event(const Context& c, const Command& wait, u32 rank) {
  if (wait.opcode == kWaitPrevious && c.iteration == 0) return;
  const u32* counter = c.counters() + wait.counter(c.iteration) * kCounterWords;
  if (is_collective_wait(wait)) {
    while (ptx::load_system_acquire(counter + 1 + rank) <= c.step && !abandoned(kOtherSms)) {
    }
  } else {
    while (ptx::load_acquire(counter) < (c.step + 1) * wait.c && !abandoned(kOtherSms)) {
    }
  }
}

// The last to arrive at a collective event has acquired all earlier arrivals of its rank, and releases them with one
// fence. It then uses plain stores, because GPUs that PCIe joins have no atomics on each other's memory.
MPKC_INLINE void signal_event(const Context& c, const Command& signal) {
  const u32 counter = signal.counter(c.iteration) * kCounterWords;
  if (kRanks == 1 || signal.c == 0) return ptx::increment_release(c.counters() + counter);
  if (ptx::increment_acquire_release(c.counters() + counter) + 1 != (c.step + 1) * signal.c) return;
  ptx::fence_system();
#pragma unroll
  for (u32 rank = 0; rank < kRanks; ++rank) {
    store_system_word(c.peer(rank).counters + (c.counters() - c.launch.own.counters) + counter + 1 + c.rank(),
                      c.step + 1);
  }
}
