// Writes the blocks of pairs. Each thread has an expert, and goes through all pairs twice: to count its own, and to
// list them.
#pragma once
#include "commands.cuh"
#include "experts/expert_blocks.cuh"

template <class S>
struct SortByExpert : Task {
  using Work = ExpertBlocks<S>;
  static_assert(S::kExperts <= kThreads);

  struct Scratch {
    u32 blocks[kThreads];
    unsigned char experts[Work::kMostPairs];
  };

  static MPKC_INLINE void run(RingConsumer&, const Context& c, u32, u32) {
    mark(c, Moment::kInputsReady);
    Scratch& shared = scratch<Scratch>();
    const u32 pairs = c.rows() * S::kChoices, expert = ptx::thread();
#pragma unroll 4
    for (u32 pair = ptx::thread(); pair < pairs; pair += kThreads) {
      Words<1> chosen;
      S::Routes::fetch(chosen, c.at_row(pair / S::kChoices), pair % S::kChoices);
      shared.experts[pair] = u32(fminf(fmaxf(chosen[0], 0), S::kExperts - 1));
    }
    sync_task();

    u32 own = 0, first = 0;
#pragma unroll 8
    for (u32 pair = 0; pair < pairs; ++pair) own += shared.experts[pair] == expert;
    shared.blocks[expert] = ceil_div(own, S::kBlockPairs);
    sync_task();
#pragma unroll 8
    for (u32 earlier = 0; earlier < smaller(expert, S::kExperts); ++earlier) first += shared.blocks[earlier];
    if (expert == S::kExperts - 1) *Work::count(c) = first + shared.blocks[expert];

    const auto put = [&](u32 n, u32 pair) {
      u32* block = Work::block(c, first + n / S::kBlockPairs);
      block[0] = expert, block[1 + n % S::kBlockPairs] = pair;
    };
    u32 listed = 0;
#pragma unroll 4
    for (u32 pair = 0; pair < (own ? pairs : 0); ++pair) {
      if (shared.experts[pair] == expert) put(listed++, pair);
    }
#pragma unroll 1
    for (; listed % S::kBlockPairs; ++listed) put(listed, Work::kNoPair);
    sync_task();
  }
};
