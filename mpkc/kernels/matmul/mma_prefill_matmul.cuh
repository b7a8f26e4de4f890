// epilogue(matrix @ operand) in blocks of up to 128 rows, with mma.sync: for GPUs that have no wgmma.
//
// For every 128 columns the ring brings two slots of weights and then two of the operand, 64 columns each. A warp has
// 4 tiles and 64 rows. Its weights move to registers at once, so the ring may be as short as two slots.
#pragma once
#include "matmul/prefill_tile.cuh"

template <class S>
struct MmaPrefillMatmul : PrefillTile<S> {
  using Tile = PrefillTile<S>;
  static constexpr u32 kUnitRows = 2 * kRoundRows;
  static_assert(S::kBlockRows == kUnitRows);

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 task, u32) {
    const MatmulSources sources = MatmulSources::of<S>(c);
    sources.for_each_part<S>(task, [&](const Part& part) MPKC_INLINE_LAMBDA {
#pragma unroll 1
      for (u32 strip = part.first_strip; strip < part.end_strip && !ring.stopped(); ++strip) {
        sources.template produce_weights<typename S::Encoding, 1>(ring, part, strip);
        sources.template produce_operand<kUnitRows>(ring, part, strip, 2);
      }
    });
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 task, u32) {
    MatmulSources::of<S>(c).template for_each_part<S>(task, [&](const Part& part) MPKC_INLINE_LAMBDA {
      mark(c, Moment::kStreamReady);
      Sums sums = {};
#pragma unroll 1
      for (u32 strip = part.first_strip; strip < part.end_strip; ++strip) multiply_strip(ring, sums);
      mark(c, Moment::kInputsReady);
#pragma unroll
      for (u32 pair = 0; pair < 2; ++pair) {
        if (own_row() >= part.rows) break;
        Tile::finish_round(c, part, own_row(), warp() % 4 * 2 + pair, [&](u32 j, u32 n) { return sums[pair][j][n]; });
      }
    });
    sync_task();
  }

 private:
  using Sums = float[2][kRoundRows / 8][4];  // for each pair of tiles and each 8 rows

  static MPKC_INLINE u32 own_row() { return warp() / 4 * kRoundRows; }

  static MPKC_INLINE void multiply_strip(RingConsumer& ring, Sums& sums) {
    using Strip = typename S::Encoding;
    TilePair weights[2];
    const Held first = ring.acquire(), second = ring.acquire();
#pragma unroll
    for (u32 pair = 0; pair < 2; ++pair) {
      const char* slot = (warp() % 4 < 2 ? first : second).data;
      weights[pair] = StripPair<Strip>(slot, warp() % 2 * 4 + 2 * pair, Strip::kStripBytes).decode();
    }
    ring.release(first);
    ring.release(second);

#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      // The slot has two panels of all 128 rows.
      const Held slot = ring.acquire();
      const u32 row = own_row() + lane() / 16 * 8 + lane() % 8, column = lane() / 8 % 2 * 8;
#pragma unroll
      for (u32 n = 0; n < 16; ++n) {
        const u32 k = n / 4, j = n % 4 * 2;
        u32 operand[4];
        ptx::load_matrices(
            operand, slot.data + 2 * in_panel(row, column + k % 2 * 16) + (k / 2 * kUnitRows + 8 * j) * kPanelRowBytes);
#pragma unroll
        for (u32 pair = 0; pair < 2; ++pair) {
          ptx::mma(sums[pair][j], weights[pair].of[4 * half + k], operand[0], operand[1]);
          ptx::mma(sums[pair][j + 1], weights[pair].of[4 * half + k], operand[2], operand[3]);
        }
      }
      ring.release(slot);
    }
  }
};
