// How attention shares out a cache at run time. `_SplitStage` in mpkc/kernels/attention/tasks.py is the same rule.
#pragma once
#include "attention/cache.cuh"
#include "attention/scores.cuh"

template <class S>
struct Splitting {
  static constexpr u32 kQuads = ceil_div(S::Cache::kHeadSize, 4);
  static constexpr u32 kRecordSize = 4 * kQuads + 4;

  static MPKC_INLINE u32 splits(const Context& c) {
    const u32 pieces = ceil_div(S::Cache::tokens(c) - S::Window::first_cached(c), S::Cache::kPieceTokens);
    return pieces <= S::kMaxUnsplitPieces ? 1 : smaller(pieces, S::kSplits);
  }

  static MPKC_INLINE u32 record(u32 head, u32 split) { return (head * S::kSplits + split) * kRecordSize; }
};
