// epilogue(matrix @ operand) for 16 tiles of weights and a block of 256 rows, with wgmma.
//
// For every 128 columns the ring brings two slots of weights, 8 tiles for each group of four warps, and then four slots
// of the operand, 32 columns each. Weights are operand A, so no operand of an instruction spans two slots.
// A block of at most 64 rows needs only one slot of the operand, and instructions a quarter as wide. Its sums have the
// same bits.
#pragma once
#include "matmul/prefill_tile.cuh"

template <class S>
struct PrefillMatmul : PrefillTile<S> {
  using Tile = PrefillTile<S>;
  using Tile::kPanelRowBytes, Tile::kRoundRows, Tile::kRoundSums, Tile::kTileStrips;
  using typename Tile::Group;
  static constexpr u32 kBlocks = S::kRows / kPrefillRows;

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 unit, u32) {
    const u32 first_row = unit % kBlocks * kPrefillRows;
    if (first_row >= c.rows()) return;
    const Group group(unit / kBlocks);
#pragma unroll 1
    for (u32 strip = 0; strip < kTileStrips; ++strip) {
      Tile::produce_weights(ring, c, group.first_tile, strip);
      if (is_short(c, first_row)) {
        Tile::template produce_operand<kRoundRows>(ring, c, first_row, group.head, strip);
      } else {
        Tile::template produce_operand<kPrefillRows>(ring, c, first_row, group.head, strip);
      }
    }
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 unit, u32) {
    const u32 first_row = unit % kBlocks * kPrefillRows;
    if (first_row >= c.rows()) return;
    mark(c, Moment::kStreamReady);
    float sums[kPrefillRows / 2] = {};
    is_short(c, first_row) ? multiply<kRoundRows>(ring, sums) : multiply<kPrefillRows>(ring, sums);
    mark(c, Moment::kInputsReady);
    finish(c, first_row, Group(unit / kBlocks), sums);
    sync_task();
  }

 private:
  static MPKC_INLINE bool is_short(const Context& c, u32 first_row) { return c.rows() <= first_row + kRoundRows; }

  // Slots are freed in order, so one that stayed for a whole strip would halve the ring. The weights move to registers
  // at once instead. While one group of warps does that, the other keeps the tensor cores busy.
  template <u32 kRows>
  static MPKC_INLINE void multiply(RingConsumer& ring, float (&sums)[kPrefillRows / 2]) {
    constexpr u32 kPanelMmas = kPrefillPanelColumns / 16, kSlotMmas = kPrefillRows / kRows * kPanelMmas;
#pragma unroll 1
    for (u32 strip = 0; strip < kTileStrips; ++strip) {
      u32 weights[kStripColumns / 16][4];
      const Held first = ring.acquire(), second = ring.acquire();
      Tile::load_pair(weights, (warp() < 4 ? first : second).data, warp() % 4 * 2);
      ring.release(first);
      ring.release(second);

      Held operand;
#pragma unroll
      for (u32 slot = 0; slot < kStripColumns / 16 / kSlotMmas; ++slot) {
        const Held earlier = operand;
        operand = ring.acquire();
        ptx::begin_wide_mmas(sums);
#pragma unroll
        for (u32 n = 0; n < kSlotMmas; ++n) {
          const char* columns =
              operand.data + n / kPanelMmas * kRows * kPanelRowBytes + n % kPanelMmas * 2 * kBlockBytes;
          ptx::wide_mma<kRows>(sums, weights[slot * kSlotMmas + n], {columns, kBlockBytes, 8 * kPanelRowBytes});
        }
        ptx::commit_wide_mmas();
        if (slot > 0) ptx::wait_for_wide_mmas<1>(sums), ring.release(earlier);
      }
      ptx::wait_for_wide_mmas<0>(sums);
      ring.release(operand);
    }
  }

  static MPKC_INLINE void finish(const Context& c, u32 first_row, Group group, float (&sums)[kPrefillRows / 2]) {
    const u32 first_tile = group.first_tile + 2 * warp();
    // Moving the next sums to the front keeps them in registers without four copies of the code.
#pragma unroll 1
    for (u32 round = 0; round < kPrefillRows / kRoundRows && first_row + round * kRoundRows < c.rows(); ++round) {
      Tile::finish_round(c, first_row + round * kRoundRows, group.head, first_tile,
                         [&](u32 j, u32 n) { return sums[4 * j + n]; });
#pragma unroll
      for (u32 n = kRoundSums; n < kPrefillRows / 2; ++n) sums[n - kRoundSums] = sums[n];
    }
  }
};
