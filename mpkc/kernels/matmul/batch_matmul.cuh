// epilogue(matrix @ operand) for up to 16 rows.
//
// The operand is too large for shared memory and cannot be fetched ahead, so it stays out of the ring. Warp w takes
// strip w of every slot and reads the same columns of the operand from L2. A batch of tiles goes by column by column,
// which uses each of those reads for all of its tiles. A slot of codes holds those columns of several tiles.
#pragma once
#include "commands.cuh"
#include "format.cuh"
#include "formula.cuh"

template <class S>
struct BatchMatmul : Task {
  using Epilogue = typename S::Epilogue;
  using Strip = typename S::Encoding;

  static constexpr u32 kTileStrips = S::kColumns / kStripColumns, kTileSlots = ceil_div(kTileStrips, kWarps);
  static constexpr u32 kBatchTiles = S::kTiles, kBatchUnits = kBatchTiles / S::kWays;
  static constexpr u32 kOutputsPerThread = ceil_div(kBatchUnits * kBatchRows * kTileRows, kThreads);

  struct Scratch {
    float sums[kWarps][kBatchTiles][kBatchRows * kTileRows];
  };

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 first, u32 count) {
    if (c.rows() == 0) return;
    const u32 end = (first + count) * S::kWays;
#pragma unroll 1
    for (u32 batch = first * S::kWays; batch < end && !ring.stopped(); batch += kBatchTiles) {
#pragma unroll 1
      for (u32 strip = 0; strip < kTileStrips; strip += kWarps) {
#pragma unroll 1
        for (u32 tile = batch; tile < smaller(batch + kBatchTiles, end); tile += Strip::kSlotTurns) {
          const char* from = S::Matrix::at(c) + (u64(tile) * kTileStrips + strip) * Strip::kStripBytes;
          const u32 tiles = Strip::kHasCodes ? smaller(Strip::kSlotTurns, smaller(batch + kBatchTiles, end) - tile) : 1;
          ring.gather<Strip::kSlotTurns, kWarps * Strip::kStripBytes>(
              from, tiles, kTileStrips * Strip::kStripBytes, Reuse::kReadOnce,
              smaller(kWarps, kTileStrips - strip) * Strip::kStripBytes);
        }
      }
    }
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 first, u32 count) {
    if (c.rows() == 0) return;  // a prefill step in which no prompt ends
    mark(c, Moment::kInputsReady);
    const u32 head = S::kHeads > 1 ? first * kTileRows / (Epilogue::kVectors / S::kHeads) : 0;
    Columns next;
    next.fetch(c, head, 0);
#pragma unroll 1
    for (u32 done = 0; done < count; done += kBatchUnits) {
      const u32 units = smaller(kBatchUnits, count - done);
      Element<Epilogue> epilogues[kOutputsPerThread];
      for_each_output(c, first + done, units, [&](u32 n, const Context& row, u32 g) { epilogues[n].start(row, g); });

      float sums[kBatchTiles][4] = {};
#pragma unroll 1
      for (u32 slot = 0; slot < kTileSlots; ++slot) {
        const Columns columns = next;
        if (slot + 1 < kTileSlots || done + kBatchUnits < count)
          next.fetch(c, head, slot + 1 < kTileSlots ? slot + 1 : 0);
        StripReader<Strip> reader;
#pragma unroll
        for (u32 tile = 0; tile < kBatchTiles; ++tile) {
          if (tile >= units * S::kWays) break;
          Strip weights;
          reader.take(weights, ring, tile, tile + 1 == units * S::kWays);
          if (has_strip(slot)) columns.multiply(weights.decode(), sums[tile]);
        }
      }

      const Scratch& shared = scratch<Scratch>();
      publish(sums);
      sync_task();
      for_each_output(c, first + done, units, [&](u32 n, const Context& row, u32 g) {
        float accumulators[S::kWays] = {};
#pragma unroll
        for (u32 part = 0; part < S::kWays * kWarps; ++part) {
          const u32 tile = (g / kTileRows - first - done) * S::kWays + part / kWarps;
          accumulators[part / kWarps] += shared.sums[part % kWarps][tile][row.row * kTileRows + g % kTileRows];
        }
        S::Output::template store<1>(row, g, {epilogues[n].finish(row, g, nullptr, accumulators)});
      });
      sync_task();
    }
  }

 protected:
  static MPKC_INLINE bool has_strip(u32 slot) {
    return kTileStrips % kWarps == 0 || slot * kWarps + warp() < kTileStrips;
  }

  static MPKC_INLINE void publish(const float (&sums)[kBatchTiles][4]) {
    Scratch& shared = scratch<Scratch>();
#pragma unroll
    for (u32 n = 0; n < 4 * kBatchTiles; ++n) {
      shared.sums[warp()][n / 4][n / 2 % 2 * 64 + lane() * 2 + n % 2] = sums[n / 4][n % 4];
    }
  }

  // This warp's 128 columns of the operand, as operand A of eight mmas.
  struct Columns {
    u32 fragments[8][4] = {};

    MPKC_INLINE void fetch(const Context& c, u32 head, u32 slot) {
      if (!has_strip(slot)) return;
      const u32 strip = head * kTileStrips + slot * kWarps + warp();
      const u32* words = reinterpret_cast<const u32*>(S::Operand::at(c, strip * kStripColumns)) + lane();
#pragma unroll
      for (u32 n = 0; n < 32; ++n) {
        // The odd registers hold the rows from 8 on.
        if (n % 2 == 0 || (S::kRows > 8 && c.rows() > 8)) fragments[n / 4][n % 4] = load_word(words + 32 * n);
      }
    }

    MPKC_INLINE void multiply(const Blocks& weights, float (&sums)[4]) const {
      float odd[4] = {};  // a second chain
#pragma unroll
      for (u32 n = 0; n < 4; ++n) {
        ptx::mma(sums, fragments[2 * n], weights.of[n][0], weights.of[n][1]);
        ptx::mma(odd, fragments[2 * n + 1], weights.of[n][2], weights.of[n][3]);
      }
#pragma unroll
      for (u32 e = 0; e < 4; ++e) sums[e] += odd[e];
    }
  };

  template <class Visit>
  static MPKC_INLINE void for_each_output(const Context& c, u32 first, u32 units, Visit visit) {
#pragma unroll
    for (u32 n = 0; n < kOutputsPerThread; ++n) {
      const u32 at = n * kThreads + ptx::thread(), row = at / kTileRows % kBatchRows,
                unit = at / kTileRows / kBatchRows;
      const u32 g = (first + unit) * kTileRows + at % kTileRows;
      if (unit < units && row < c.rows() && g < Epilogue::kVectors) visit(n, c.at_row(row), g);
    }
  }
};
