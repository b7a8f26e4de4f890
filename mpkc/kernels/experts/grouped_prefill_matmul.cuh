// The matmul of a prefill's rows with their experts, with wgmma. Each warp has two of an item's tiles as operand A.
#pragma once
#include "experts/expert_items.cuh"

template <class S>
struct GroupedPrefillMatmul : ExpertItems<S> {
  using Base = ExpertItems<S>;
  using Item = typename Base::Item;
  using Work = ExpertBlocks<S>;
  using Strip = typename S::Encoding;

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 task, u32) {
    Base::for_each_item(ring, c, task, [&](const Item& item) MPKC_INLINE_LAMBDA {
      Sums sums = {};
      item.pairs() <= kRoundPairs ? multiply<kRoundPairs>(ring, c, item, sums)
                                  : multiply<S::kBlockPairs>(ring, c, item, sums);
      // Moving the next sums to the front keeps them in registers without four copies of the code.
#pragma unroll 1
      for (u32 first = 0; first < smaller(item.pairs(), S::kBlockPairs); first += kRoundPairs) {
        finish(c.of_expert(item.expert()), item, first, sums);
#pragma unroll
        for (u32 n = kRoundPairs / 2; n < S::kBlockPairs / 2; ++n) sums[n - kRoundPairs / 2] = sums[n];
      }
    });
  }

 private:
  using Sums = float[S::kBlockPairs / 2];
  static constexpr u32 kRoundPairs = 32;

  template <u32 kPairs>
  static MPKC_INLINE void multiply(RingConsumer& ring, const Context& c, const Item& item, Sums& sums) {
    typename Base::Operands operands(c, item, kPairs == kRoundPairs ? 1 : 3);
    Held halves[2];
    ptx::pin<kPairs>(sums);
#pragma unroll 1
    for (u32 strip = 0; strip < Base::kTileStrips; ++strip) {
      const u32 turn = strip % Strip::kSlotTurns;
      if (turn == 0) halves[0] = ring.acquire(), halves[1] = ring.acquire();
      const StripPair<Strip> tiles(warp() < 4 ? halves[0].data : halves[1].data,
                                   warp() % 4 * 2 * Strip::kSlotTurns + turn, Strip::kSlotTurns * Strip::kStripBytes);
      if (turn + 1 == Strip::kSlotTurns || strip + 1 == Base::kTileStrips)
        ring.release(halves[0]), ring.release(halves[1]);
      const char* panels = reinterpret_cast<const char*>(operands.take(strip));
      const TilePair weights = tiles.decode();
      ptx::begin_wide_mmas();
#pragma unroll
      for (u32 n = 0; n < kStripColumns / 16; ++n) {
        ptx::wide_mma<kPairs>(sums, weights.of[n], ptx::SharedMatrix::swizzled(panels, 2 * operands.place(0, 16 * n)));
      }
      ptx::commit_wide_mmas();
      ptx::wait_for_wide_mmas<0>();
    }
    ptx::pin<kPairs>(sums);
  }

  // Sum 4 j + 2 t + e is of the pair 8 j + lane % 4 * 2 + e after the first, and of line lane / 4 of the warp's tile t.
  // What does not exist is computed for the first pair or the last tile, and not stored.
  static MPKC_INLINE void finish(const Context& c, const Item& item, u32 first, const Sums& sums) {
    constexpr u32 kOutputs = 2 / S::kWays, kElements = kRoundPairs / 4 * kOutputs;
    const u32 own_lane = ptx::opaque(lane()), first_unit = (item.first_tile + 2 * ptx::opaque(warp())) / S::kWays;
    u32 pairs[kRoundPairs / 4];
#pragma unroll
    for (u32 n = 0; n < kRoundPairs / 4; ++n) pairs[n] = item.pair(c, first + n / 2 * 8 + own_lane % 4 * 2 + n % 2);
    Element<typename S::Epilogue> epilogues[kElements];
#pragma unroll
    for (u32 finishing = 0; finishing < 2; ++finishing) {
#pragma unroll
      for (u32 n = 0; n < kElements; ++n) {
        const u32 t = n % kOutputs, e = n / kOutputs % 2, j = n / kOutputs / 2;
        const bool has_pair = pairs[2 * j + e] < Work::kMostPairs;
        const u32 pair = has_pair ? pairs[2 * j + e] : 0, unit = smaller(first_unit + t, S::kMatrixUnits - 1);
        const Context row = c.at_row(pair / S::kChoices);
        const u32 g = Work::output_of(pair % S::kChoices, unit * kTileRows + own_lane / 4);
        if (!finishing) {
          epilogues[n].start(row, g);
          continue;
        }
        const float accumulators[2] = {sums[4 * j + 2 * t + e], sums[4 * j + 2 + e]};
        const float value = epilogues[n].finish(row, g, nullptr, accumulators);
        if (has_pair && unit == first_unit + t) S::Output::template store<1>(row, g, {value});
      }
    }
  }
};
