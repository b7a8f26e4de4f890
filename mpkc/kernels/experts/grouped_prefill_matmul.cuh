// The matmul of a prefill's rows with their experts. An item is 16 tiles for one block of pairs.
//
// A block's rows lie anywhere in the operand, so they stay out of the ring. Each warp has 16 of them, reads those from
// L2 and multiplies them by all the tiles. The warps therefore have no sums to combine, and one without rows only keeps
// pace.
#pragma once
#include "commands.cuh"
#include "format.cuh"
#include "formula.cuh"
#include "experts/expert_blocks.cuh"

template <class S>
struct GroupedPrefillMatmul : Task {
  using Work = ExpertBlocks<S>;
  using Strip = typename S::Encoding;
  static constexpr u32 kItemTiles = 16, kTiles = S::kMatrixUnits * S::kWays, kParts = ceil_div(kTiles, kItemTiles);
  static constexpr u32 kTileStrips = S::kColumns / kStripColumns;
  static_assert(S::kBlockPairs == 16 * kWarps);

  // For every 128 columns, two slots of 8 tiles. Past the last tile, a slot gets that tile again.
  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 task, u32) {
    Work::template produce_items<kParts>(ring, c, task, [&](u32 expert, u32 part) MPKC_INLINE_LAMBDA {
#pragma unroll 1
      for (u32 slot = 0; slot < 2 * kTileStrips; ++slot) {
        const u32 tile = smaller(part * kItemTiles + slot % 2 * 8, kTiles - 1);
        const char* from =
            S::Matrix::at(c) + ((u64(expert) * kTiles + tile) * kTileStrips + slot / 2) * Strip::kStripBytes;
        ring.gather<8, Strip::kStripBytes>(from, smaller(8, kTiles - tile), kTileStrips * Strip::kStripBytes,
                                           Reuse::kReadAgain);
      }
    });
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 task, u32) {
    mark(c, Moment::kInputsReady);
    Work::template run_items<kParts>(ring, c, task, [&](u32 block, u32 part) MPKC_INLINE_LAMBDA {
      // The same for all lanes, even if the blocks are garbage.
      const bool has_rows = ptx::warp_max(Work::pair(c, block, 16 * warp()) < Work::kMostPairs);
      if (!has_rows) {
#pragma unroll 1
        for (u32 slot = 0; slot < 2 * kTileStrips; ++slot) ring.release(ring.acquire());
        return;
      }
      const Context own = c.of_expert(Work::expert(c, block));
      float sums[kItemTiles][4] = {};
      multiply(ring, PairOperands<S>(c, block, 16 * warp()), sums);
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 pair = Work::pair(c, block, 16 * warp() + 8 * half + lane() / 4);
        if (pair < Work::kMostPairs) finish(own.at_row(pair / S::kChoices), pair % S::kChoices, part, half, sums);
      }
      ptx::sync_warp();
    });
    sync_task();
  }

 private:
  static MPKC_INLINE void multiply(RingConsumer& ring, const PairOperands<S>& operands, float (&sums)[kItemTiles][4]) {
#pragma unroll 1
    for (u32 strip = 0; strip < kTileStrips; ++strip) {
      u32 fragments[8][4];
      operands.fetch(fragments, strip);
#pragma unroll
      for (u32 first = 0; first < kItemTiles; first += 8) {
        const Held slot = ring.acquire();
#pragma unroll
        for (u32 tile = 0; tile < 8; ++tile) {
          Strip weights;
          weights.load(slot.data, tile);
          const Blocks blocks = weights.decode();
#pragma unroll
          for (u32 n = 0; n < 8; ++n)
            ptx::mma(sums[first + tile], fragments[n], blocks.of[n / 2][n % 2 * 2], blocks.of[n / 2][n % 2 * 2 + 1]);
        }
        ring.release(slot);
      }
    }
  }

  // Sum 2 half + e of a tile is its output lane % 4 * 2 + e, for the warp's pair 8 half + lane / 4.
  static MPKC_INLINE void finish(const Context& row, u32 choice, u32 part, u32 half,
                                 const float (&sums)[kItemTiles][4]) {
#pragma unroll
    for (u32 tile = 0; tile < kItemTiles; tile += S::kWays) {
      if (part * kItemTiles + tile >= kTiles) break;
      const u32 g = Work::output_of(choice, (part * kItemTiles + tile) / S::kWays * kTileRows + lane() % 4 * 2);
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
