// Combines the records of the rows whose attention is split. A warp takes 128 outputs of each head of an item.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "attention/cache.cuh"
#include "attention/scores.cuh"

template <class S>
struct MergeRows : Task {
  using Split = Splitting<S>;
  using Records = typename S::Records;
  static constexpr u32 kParts = ceil_div(Split::kQuads, 32), kHeads = S::kItemHeads, kRowItems = S::kHeads / kHeads;
  static constexpr u32 kAtOnce = smaller(kHeads > 1 ? 3 : 8, S::kSplits), kLoads = kHeads * kAtOnce;

  static MPKC_INLINE void run(RingConsumer&, const Context& c, u32 task, u32) {
#pragma unroll 1
    for (u32 n = warp(), item; (item = task + n / kParts * S::kTasks) < c.rows() * kRowItems; n += kWarps) {
      const Context row = c.at_row(item / kRowItems);
      if (const u32 splits = Split::splits(row); splits > 1)
        merge(row, item % kRowItems * kHeads, n % kParts * 32 + lane(), splits);
    }
    sync_task();
  }

 private:
  struct Head {
    float largest = -1e30f, weight = 0, sums[4] = {};

    // A record's scales are its largest score and its sum of weights.
    MPKC_INLINE void add(const Words<4>* weighted, const Words<2>* scales, u32 records) {
      float top = largest;
#pragma unroll
      for (u32 n = 0; n < kAtOnce; ++n) top = n < records ? fmaxf(top, Records::value(scales[n], 0)) : top;
      const float decay = ptx::exp2(largest - top);
      largest = top, weight *= decay;
#pragma unroll
      for (u32 e = 0; e < 4; ++e) sums[e] *= decay;
#pragma unroll
      for (u32 n = 0; n < kAtOnce; ++n) {
        const float factor = n < records ? ptx::exp2(Records::value(scales[n], 0) - top) : 0;
        weight += factor * Records::value(scales[n], 1);
#pragma unroll
        for (u32 e = 0; e < 4; ++e) sums[e] += factor * Records::value(weighted[n], e);
      }
    }

    MPKC_INLINE void store(const Context& c, u32 head, u32 quad) {
      const float inverse = ptx::divide(1, weight);
#pragma unroll
      for (u32 e = 0; e < 4; ++e) sums[e] *= inverse;
      store_within<typename S::Output, S::Cache::kValueSize>(c, head * S::Cache::kValueSize, 4 * quad, sums);
    }
  };

  static MPKC_INLINE void merge(const Context& c, u32 first_head, u32 quad, u32 splits) {
    Head heads[kHeads];
#pragma unroll 1
    for (u32 first = 0; first < splits; first += kAtOnce) {
      Words<4> weighted[kLoads] = {};
      Words<2> scales[kLoads] = {};
      const auto exists = [&](u32 n) { return first + n % kAtOnce < splits; };
      const auto fetch = [&](u32 n) {
        const u32 record = Split::record(first_head + n / kAtOnce, first + n % kAtOnce);
        Records::fetch(weighted[n], c, record + 4 * smaller(quad, Split::kQuads - 1));
        Records::fetch(scales[n], c, record + 4 * Split::kQuads);
      };
#pragma unroll
      for (u32 n = 0; n < kLoads; ++n) {
        if (exists(n)) fetch(n);
      }
      poll<kLoads>(fetch, [&](u32 n) {
        return !exists(n) || (Records::arrived(weighted[n], c) & Records::arrived(scales[n], c));
      });
      ptx::sync_warp();
      mark(c, Moment::kInputsReady);
#pragma unroll
      for (u32 n = 0; n < kHeads; ++n) heads[n].add(weighted + n * kAtOnce, scales + n * kAtOnce, splits - first);
    }
#pragma unroll
    for (u32 n = 0; n < kHeads; ++n) heads[n].store(c, first_head + n, quad);
  }
};
