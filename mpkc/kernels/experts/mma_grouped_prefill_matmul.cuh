// The matmul of a prefill's rows with their experts, with mma.sync: for GPUs that have no wgmma. Each warp has 16 of a
// block's pairs. If a block has few, the warps that have the same ones share the tiles. None has sums to combine.
#pragma once
#include "experts/expert_items.cuh"

template <class S>
struct MmaGroupedPrefillMatmul : ExpertItems<S> {
  using Base = ExpertItems<S>;
  using Work = ExpertBlocks<S>;
  using Strip = typename S::Encoding;
  static constexpr u32 kItemTiles = Base::kItemTiles, kTiles = Base::kTiles, kTileStrips = Base::kTileStrips;

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 task, u32) {
    Base::for_each_item(ring, c, task, [&](const typename Base::Item& item) MPKC_INLINE_LAMBDA {
      const u32 pairs = item.pairs(), shift = pairs <= 16 ? 0 : pairs <= 32 ? 1 : pairs <= 64 ? 2 : 3;
      const u32 row_warps = 1 << shift, first = 16 * (warp() & (row_warps - 1));
      const u32 own_tiles = first < pairs ? ((1 << 2 * row_warps) - 1) << 2 * (warp() & -row_warps) : 0;
      float sums[kItemTiles][4] = {};
      multiply(ring, {c, item, shift}, first, own_tiles, sums);
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        if (const u32 pair = item.pair(c, first + 8 * half + lane() / 4); pair < Work::kMostPairs) {
          const Context row = c.of_expert(item.expert()).at_row(pair / S::kChoices);
          finish(row, pair % S::kChoices, item.first_tile, own_tiles, half, sums);
        }
      }
      ptx::sync_warp();
    });
  }

 private:
  // `own_tiles` has a bit for each tile, and neighbours share theirs.
  static MPKC_INLINE void multiply(RingConsumer& ring, typename Base::Operands operands, u32 first_pair, u32 own_tiles,
                                   float (&sums)[kItemTiles][4]) {
    Held slots[2];
#pragma unroll 1
    for (u32 strip = 0; strip < kTileStrips; ++strip) {
      u32 fragments[8][4];
      const u16* panels = operands.take(strip);
#pragma unroll
      for (u32 n = 0; n < 8; ++n) {
        ptx::load_matrices(fragments[n], panels + operands.place(first_pair + lane() % 16, 16 * n + lane() / 16 * 8));
      }
#pragma unroll
      for (u32 first = 0; first < kItemTiles; first += 8) {
        const u32 turn = strip % Strip::kSlotTurns;
        Held& slot = slots[first / 8];
        if (turn == 0) slot = ring.acquire();
#pragma unroll
        for (u32 tile = 0; tile < 8; ++tile) {
          if (!(own_tiles >> (first + tile / 2 * 2) & 1)) continue;
          Strip weights;
          weights.load(slot.data, tile * Strip::kSlotTurns + turn);
          const Blocks blocks = weights.decode();
#pragma unroll
          for (u32 n = 0; n < 8; ++n)
            ptx::mma(sums[first + tile], fragments[n], blocks.of[n / 2][n % 2 * 2], blocks.of[n / 2][n % 2 * 2 + 1]);
        }
        if (turn + 1 == Strip::kSlotTurns || strip + 1 == kTileStrips) ring.release(slot);
      }
    }
  }

  // Sum 2 half + e of a tile is its output lane % 4 * 2 + e, for the warp's pair 8 half + lane / 4.
  static MPKC_INLINE void finish(const Context& row, u32 choice, u32 first_tile, u32 own_tiles, u32 half,
                                 const float (&sums)[kItemTiles][4]) {
#pragma unroll
    for (u32 tile = 0; tile < kItemTiles; tile += S::kWays) {
      if (first_tile + tile >= kTiles || !(own_tiles >> tile & 1)) continue;
      const u32 g = Work::output_of(choice, (first_tile + tile) / S::kWays * kTileRows + lane() % 4 * 2);
      float values[2];
#pragma unroll
      for (u32 e = 0; e < 2; ++e) {
        Element<typename S::Epilogue> epilogue;
        epilogue.start(row, g + e);
        const float accumulators[2] = {sums[tile][2 * half + e], sums[tile + S::kWays - 1][2 * half + e]};
        values[e] = epilogue.finish(row, g + e, nullptr, accumulators);
      }
      S::Output::store(row, g, values);
    }
  }
};
