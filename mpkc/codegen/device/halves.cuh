// Counters and tags must be zero at launch. A function may be done in microseconds, which is what a memset takes. So it
// has two halves of both: a launch uses one and clears the other, and its end orders that before the next launch.
#pragma once
#include "context.cuh"

template <class Program>
class Halves {
 public:
  // For one thread, before the block's first barrier. Each SM keeps a word of its own, and all change in step.
  static MPKC_INLINE void choose(const Launch& launch) {
    if constexpr (kExist) {
      u32* word = launch.own.counters + 2 * kCounters + ptx::block();
      const u32 half = control().half = load_word(word);
      ptx::store_relaxed<1>(word, {half ^ 1});
    }
  }

  static MPKC_INLINE void enter(Context& c) {
    if constexpr (kExist) c.arena_start = control().half * kArena, c.counters_start = control().half * kCounters;
  }

  // For one warp of each SM.
  static MPKC_INLINE void clear_the_other(const Context& c) {
    if constexpr (kExist) {
      clear<4, kArena>(c.launch.own.arena + (kArena - c.arena_start));
      clear<1, kCounters>(c.launch.own.counters + (kCounters - c.counters_start));
    }
  }

 private:
  // The words of one half. An arena without tags needs no second one, and has 0 here.
  static constexpr u32 kArena = Program::kArenaHalf, kCounters = Program::kCountersHalf;
  static constexpr bool kExist = kArena + kCounters > 0;

  template <int kWidth, u32 kWords>
  static MPKC_INLINE void clear(u32* start) {
    static_assert(kWords % kWidth == 0);
#pragma unroll 1
    for (u64 at = (ptx::block() * 32 + lane()) * kWidth; at < kWords; at += Program::kSms * 32 * kWidth) {
      ptx::store_relaxed<kWidth>(start + at, {});
    }
  }
};
