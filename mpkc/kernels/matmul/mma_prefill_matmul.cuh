// epilogue(matrix @ operand) for 16 tiles of weights and 128 rows, with mma.sync: for GPUs that have no wgmma.
//
// For every 128 columns the ring brings two slots of weights and then two of the operand, 64 columns each. A warp has
// 4 tiles and 64 rows. Its weights move to registers at once, so the ring may be as short as two slots.
#pragma once
#include "matmul/prefill_tile.cuh"

template <class S>
struct MmaPrefillMatmul : PrefillTile<S> {
  using Tile = PrefillTile<S>;
  using Tile::kPanelRowBytes, Tile::kRoundRows, Tile::kTileStrips;
  using typename Tile::Group;
  static constexpr u32 kUnitRows = 2 * kRoundRows, kBlocks = S::kRows / kUnitRows;

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 unit, u32) {
    const u32 first_row = unit % kBlocks * kUnitRows;
    if (first_row >= c.rows()) return;
    const Group group(unit / kBlocks);
#pragma unroll 1
    for (u32 strip = 0; strip < kTileStrips; ++strip) {
      Tile::produce_weights(ring, c, group.first_tile, strip);
      Tile::template produce_operand<kUnitRows>(ring, c, first_row, group.head, strip);
    }
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 unit, u32) {
    const u32 first_row = unit % kBlocks * kUnitRows;
    if (first_row >= c.rows()) return;
    mark(c, Moment::kStreamReady);
    Sums sums = {};
#pragma unroll 1
    for (u32 strip = 0; strip < kTileStrips; ++strip) multiply_strip(ring, sums);
    mark(c, Moment::kInputsReady);
    const Group group(unit / kBlocks);
#pragma unroll
    for (u32 pair = 0; pair < 2; ++pair) {
      const u32 first_tile = group.first_tile + warp() % 4 * 4 + 2 * pair;
      Tile::finish_round(c, first_row + own_row(), group.head, first_tile,
                         [&](u32 j, u32 n) { return sums[pair][j][n]; });
    }
    sync_task();
  }

 private:
  using Sums = float[2][kRoundRows / 8][4];  // for each pair of tiles and each 8 rows

  static MPKC_INLINE u32 own_row() { return warp() / 4 * kRoundRows; }

  static MPKC_INLINE void multiply_strip(RingConsumer& ring, Sums& sums) {
    u32 weights[2][kStripColumns / 16][4];
    const Held first = ring.acquire(), second = ring.acquire();
#pragma unroll
    for (u32 pair = 0; pair < 2; ++pair) {
      Tile::load_pair(weights[pair], (warp() % 4 < 2 ? first : second).data, warp() % 2 * 4 + 2 * pair);
    }
    ring.release(first);
    ring.release(second);

#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      // The slot has two panels of all 128 rows.
      const Held slot = ring.acquire();
      const char* row = slot.data + (own_row() + lane() / 16 * 8) * kPanelRowBytes + lane() % 16 * 16;
#pragma unroll
      for (u32 n = 0; n < 16; ++n) {
        const u32 k = n / 4, j = n % 4 * 2;
        u32 operand[4];
        ptx::load_matrices(operand, row + (k / 2 * kUnitRows + 8 * j) * kPanelRowBytes + k % 2 * 2 * kBlockBytes);
#pragma unroll
        for (u32 pair = 0; pair < 2; ++pair) {
          ptx::mma(sums[pair][j], weights[pair][4 * half + k], operand[0], operand[1]);
          ptx::mma(sums[pair][j + 1], weights[pair][4 * half + k], operand[2], operand[3]);
        }
      }
      ring.release(slot);
    }
  }
};
