// Combines the records of a split attention. A warp takes four outputs of some rows, and its lanes share the splits.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "attention/cache.cuh"
#include "attention/scores.cuh"

template <class S>
struct Merge : Task {
  using Split = Splitting<S>;
  using Records = typename S::Records;
  // As many rows at once as leave a lane at most four splits.
  // One row of wide heads has several units for each warp, which takes those at once instead.
  static constexpr bool kSharesUnits = S::kRows == 1 && S::Cache::kIsWide;
  static constexpr u32 kRowLanes = smaller(
      32, round_up_to_power_of_two(kSharesUnits
                                       ? ceil_div(S::kSplits, 5)
                                       : larger(32 / round_up_to_power_of_two(S::kRows), ceil_div(S::kSplits, 4))));
  static constexpr u32 kWarpRows = 32 / kRowLanes, kPerLane = ceil_div(S::kSplits, kRowLanes);

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    // Each lane looks at one row, so a batch of short rows is passed over at once.
    const bool is_split = lane() < task.rows() && Split::splits(task.at_row(lane())) > 1;
    u32 split_rows = ptx::warp_sum(is_split << lane());
    if (split_rows == 0) return;
    if constexpr (kSharesUnits) {
#pragma unroll 1
      for (u32 start = first + warp() * kWarpRows; start < first + count; start += kWarps * kWarpRows) {
        const u32 unit = start + lane() / kRowLanes;
        merge(task, unit / Split::kQuads, unit % Split::kQuads, unit < first + count ? Split::splits(task) : 0);
      }
      return sync_task();
    }
#pragma unroll 1
    for (u32 row = 0; split_rows; row += kWarpRows, split_rows >>= kWarpRows) {
      if (split_rows % (1 << kWarpRows) == 0) continue;
      const Context c = task.at_row(task.entry == Entry::kSingle ? 0 : row + lane() / kRowLanes);
      const u32 splits = split_rows >> lane() / kRowLanes & 1 ? Split::splits(c) : 0;
#pragma unroll 1
      for (u32 unit = first + warp(); unit < first + count; unit += kWarps) {
        merge(c, unit / Split::kQuads, unit % Split::kQuads, splits);
      }
    }
    sync_task();
  }

 private:
  // The lanes of a row with 0 splits only take part in the shuffles.
  static MPKC_INLINE void merge(const Context& c, u32 head, u32 quad, u32 splits) {
    Words<4> weighted[kPerLane] = {};
    Words<2> scales[kPerLane] = {};  // the largest score and the sum of weights
    const auto exists = [&](u32 n) { return n * kRowLanes + lane() % kRowLanes < splits; };
    const auto fetch = [&](u32 n) {
      const u32 record = Split::record(head, n * kRowLanes + lane() % kRowLanes);
      Records::fetch(weighted[n], c, record + 4 * quad);
      Records::fetch(scales[n], c, record + 4 * Split::kQuads);
    };
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) {
      if (exists(n)) fetch(n);
    }
    poll<kPerLane>(fetch, [&](u32 n) {
      return !exists(n) || (Records::arrived(weighted[n], c) & Records::arrived(scales[n], c));
    });
    ptx::sync_warp();
    mark(c, Moment::kInputsReady);

    float largest = minus_infinity(), weight = 0, sums[4] = {};
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) largest = exists(n) ? fmaxf(largest, Records::value(scales[n], 0)) : largest;
    largest = kRowLanes == 32 ? from_ordered(ptx::warp_max(ordered(largest)))
                              : across_warp<kRowLanes>(largest, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) {
      const float factor = exists(n) ? ptx::exp2(Records::value(scales[n], 0) - largest) : 0;
      weight += factor * Records::value(scales[n], 1);
#pragma unroll
      for (u32 e = 0; e < 4; ++e) sums[e] += factor * Records::value(weighted[n], e);
    }
    const auto add = [](float a, float b) { return a + b; };
    const float inverse = ptx::divide(1, across_warp<kRowLanes>(weight, add));
#pragma unroll
    for (u32 e = 0; e < 4; ++e) sums[e] = across_warp<kRowLanes>(sums[e], add) * inverse;
    if (lane() % kRowLanes == 0 && splits > 0)
      store_within<typename S::Output, S::Cache::kValueSize>(c, head * S::Cache::kValueSize, 4 * quad, sums);
  }
};
