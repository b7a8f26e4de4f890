// The ends of steps that sample nothing.
#pragma once
#include "commands.cuh"
#include "sampling/masks.cuh"

// Only its waits and its signal matter.
template <class S>
struct Arrive : Task {
  static MPKC_INLINE void run(RingConsumer&, const Context&, u32, u32) { sync_task(); }
};

template <class S>
struct Depart : Task {
  static MPKC_INLINE void run(RingConsumer&, const Context& c, u32, u32) {
    if (ptx::thread() == 0 && c.is_in_rounds()) c.end_step();
    sync_task();
  }
};

// `look_up` in reference.py is the same rule. It reads tokens up to the anchor and writes those after it, so it needs
// no event: an SM that is still ending the step before writes only the anchor.
template <class S>
struct LookUp : Task {
  struct Scratch {
    u32 best[kWarps];
  };

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32, u32) {
#pragma unroll 1
    for (u32 row = 0; row < task.rows(); row += 1 + task.launch.drafts) {
      const Context c = task.at_row(row);
      const u32 anchor = c.past(), own = ptx::warp_max(best_match(c, anchor));
      if (lane() == 0) scratch<Scratch>().best[warp()] = own;
      sync_task();
      const u32 best = ptx::warp_max(scratch<Scratch>().best[lane() % kWarps]);
      // What followed may reach the anchor, and then goes on in a cycle. With no match, the anchor repeats.
      const u32 first = best ? (best & kPositionMask) + 1 : anchor;
      if (const u32 n = ptx::thread(); n < c.launch.drafts) {
        const u32 draft = c.token_at(first + n % (anchor + 1 - first));
        ptx::store_relaxed<1>(c.token_place(anchor + 1 + n), {draft});
        tell_host_of_draft(c, anchor + 1 + n, draft);
      }
      sync_task();
    }
    if (ptx::thread() == 0) task.end_step();
  }

 private:
  static constexpr u32 kPositionBits = 24, kPositionMask = (1 << kPositionBits) - 1, kAtOnce = 8;

  // Its length, above the position of its last token. 0 for none.
  static MPKC_INLINE u32 best_match(const Context& c, u32 anchor) {
    u32 last[S::kLongest], best = 0;
#pragma unroll
    for (u32 n = 0; n < S::kLongest; ++n) last[n] = c.token_at(larger(anchor, n) - n);
#pragma unroll 1
    for (u32 first = ptx::thread(); first < anchor; first += kAtOnce * kThreads) {
      u32 tokens[kAtOnce], hits = 0;
#pragma unroll
      for (u32 n = 0; n < kAtOnce; ++n) tokens[n] = c.token_at(smaller(first + n * kThreads, anchor));
#pragma unroll
      for (u32 n = 0; n < kAtOnce; ++n) hits |= u32(tokens[n] == last[0] && first + n * kThreads < anchor) << n;
#pragma unroll 1
      for (; hits; hits &= hits - 1) {
        const u32 end = first + ptx::count_bits((hits - 1) & ~hits) * kThreads;
        u32 same = 0;
#pragma unroll
        for (u32 n = 0; n < S::kLongest; ++n) same |= u32(c.token_at(larger(end, n) - n) == last[n] && n <= end) << n;
        best = larger(best, ptx::count_bits(same & ~(same + 1)) << kPositionBits | end);
      }
    }
    return best;
  }
};
