// Combines the records of one row's split attention. Some lanes of a warp take four outputs, and share the splits.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "attention/cache.cuh"
#include "attention/scores.cuh"

template <class S>
struct Merge : Task {
  using Split = Splitting<S>;
  using Records = typename S::Records;
  // Wide heads have several units for each warp, which takes those at once.
  static constexpr u32 kUnitLanes =
      S::Cache::kIsWide ? smaller(32, round_up_to_power_of_two(ceil_div(S::kSplits, 5))) : 32;
  static constexpr u32 kWarpUnits = 32 / kUnitLanes, kPerLane = ceil_div(S::kSplits, kUnitLanes);

  static MPKC_INLINE void run(RingConsumer&, const Context& c, u32 first, u32 count) {
    const u32 splits = Split::splits(c);
    if (splits == 1) return;
#pragma unroll 1
    for (u32 start = first + warp() * kWarpUnits; start < first + count; start += kWarps * kWarpUnits) {
      const u32 unit = start + lane() / kUnitLanes;
      merge(c, unit / Split::kQuads, unit % Split::kQuads, unit < first + count ? splits : 0);
    }
    sync_task();
  }

 private:
  // The lanes of a unit with 0 splits only take part in the shuffles.
  static MPKC_INLINE void merge(const Context& c, u32 head, u32 quad, u32 splits) {
    Words<4> weighted[kPerLane] = {};
    Words<2> scales[kPerLane] = {};  // the largest score and the sum of weights
    const auto exists = [&](u32 n) { return n * kUnitLanes + lane() % kUnitLanes < splits; };
    const auto fetch = [&](u32 n) {
      const u32 record = Split::record(head, n * kUnitLanes + lane() % kUnitLanes);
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
    largest = kUnitLanes == 32 ? from_ordered(ptx::warp_max(ordered(largest)))
                               : across_warp<kUnitLanes>(largest, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) {
      const float factor = exists(n) ? ptx::exp2(Records::value(scales[n], 0) - largest) : 0;
      weight += factor * Records::value(scales[n], 1);
#pragma unroll
      for (u32 e = 0; e < 4; ++e) sums[e] += factor * Records::value(weighted[n], e);
    }
    const auto add = [](float a, float b) { return a + b; };
    const float inverse = ptx::divide(1, across_warp<kUnitLanes>(weight, add));
#pragma unroll
    for (u32 e = 0; e < 4; ++e) sums[e] = across_warp<kUnitLanes>(sums[e], add) * inverse;
    if (lane() % kUnitLanes == 0 && splits > 0)
      store_within<typename S::Output, S::Cache::kValueSize>(c, head * S::Cache::kValueSize, 4 * quad, sums);
  }
};
