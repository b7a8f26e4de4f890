// Writes the blocks of pairs, as a counting sort. The order of the blocks, and of the pairs within one, differs from
// run to run. No sum depends on either.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "experts/expert_blocks.cuh"

template <class S>
struct SortByExpert : Task {
  using Work = ExpertBlocks<S>;

  struct Scratch {
    u32 blocks;
    u32 places[S::kExperts];  // first the number of its pairs, and then the place of its next one among all blocks
  };

  static MPKC_INLINE void run(RingConsumer&, const Context& c, u32, u32) {
    mark(c, Moment::kInputsReady);
    Scratch& shared = scratch<Scratch>();
    if (ptx::thread() == 0) shared.blocks = 0;
    for (u32 expert = ptx::thread(); expert < S::kExperts; expert += kThreads) shared.places[expert] = 0;
    sync_task();
    for_each_pair(c, [&](u32, u32 expert) { ptx::add_shared(shared.places + expert, 1); });
    sync_task();

    for (u32 expert = ptx::thread(); expert < S::kExperts; expert += kThreads) {
      const u32 pairs = shared.places[expert];
      u32 block = pairs ? ptx::add_shared(&shared.blocks, ceil_div(pairs, S::kBlockPairs)) : 0;
      shared.places[expert] = block * S::kBlockPairs;
#pragma unroll 1
      for (u32 listed = 0; listed < pairs; listed += S::kBlockPairs)
        *Work::block(c, block++) = smaller(pairs - listed, S::kBlockPairs) << 16 | expert;
    }
    sync_task();

    if (ptx::thread() == 0) *Work::count(c) = shared.blocks;
    for_each_pair(c, [&](u32 pair, u32 expert) {
      // After a wait has given up, the choices may have changed since they were counted.
      const u32 place = smaller(ptx::add_shared(shared.places + expert, 1), Work::kMostBlocks * S::kBlockPairs - 1);
      Work::block(c, place / S::kBlockPairs)[1 + place % S::kBlockPairs] = pair;
    });
    sync_task();
  }

 private:
  // Calls `visit(pair, expert)` for this thread's share. It loads several choices at once to overlap their latency.
  template <class Visit>
  static MPKC_INLINE void for_each_pair(const Context& c, Visit visit) {
    constexpr u32 kAtOnce = smaller(8, ceil_div(Work::kMostPairs, kThreads));
    const u32 pairs = c.rows() * S::kChoices;
#pragma unroll 1
    for (u32 first = ptx::thread(); first < pairs; first += kAtOnce * kThreads) {
      Words<1> chosen[kAtOnce];
      const auto fetch = [&](u32 n) {
        const u32 pair = smaller(first + n * kThreads, pairs - 1);
        S::Routes::fetch(chosen[n], c.at_row(pair / S::kChoices), pair % S::kChoices);
      };
#pragma unroll
      for (u32 n = 0; n < kAtOnce; ++n) fetch(n);
      poll<kAtOnce>(fetch, [&](u32 n) { return S::Routes::arrived(chosen[n], c); });
#pragma unroll
      for (u32 n = 0; n < kAtOnce; ++n) {
        const u32 pair = first + n * kThreads;
        if (pair < pairs) visit(pair, u32(fminf(fmaxf(chosen[n][0], 0), S::kExperts - 1)));
      }
    }
  }
};
