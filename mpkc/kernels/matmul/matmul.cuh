// epilogue(matrix @ operand) for one row.
//
// A task's tiles are one run of bytes, and warp w takes strip w of every 8. Each warp moves a round of strips into
// registers before it looks at the operand, so that the wait for the operand hides those loads and frees their slots.
#pragma once
#include "commands.cuh"
#include "format.cuh"
#include "formula.cuh"

template <class S>
struct Matmul : Task {
  using Operand = typename S::Operand;
  using Epilogue = typename S::Epilogue;
  using Strip = typename S::Encoding;

  static constexpr u32 kColumns = round_up(Operand::kSize, kStripColumns);
  static constexpr u32 kTileStrips = kColumns / kStripColumns;
  static constexpr u32 kUnitStrips = S::kWays * kTileStrips;
  static constexpr u32 kBatchTiles = 32;
  // So that no batch but the last leaves part of a slot empty.
  static constexpr u32 kBatchUnits = kBatchTiles / S::kWays / 8 * 8;
  static constexpr u32 kRoundTurns = S::kHeldStrips;
  static constexpr u32 kSlotStrips = Strip::kSlotTurns * kWarps;
  static_assert(kBatchUnits * kUnitStrips % kSlotStrips == 0 && kRoundTurns % Strip::kSlotTurns == 0);

  struct Scratch {
    u16 operand[kColumns];
    float sums[kWarps][kBatchTiles * kTileRows];  // by column strip modulo kWarps, whichever warp had it
    typename Totals<Operand>::Meeting meeting;
  };

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 first, u32 count) {
    constexpr u32 kFullBytes = kSlotStrips * Strip::kStripBytes;
    const char* from = S::Matrix::at(c) + u64(first) * (kUnitStrips * Strip::kStripBytes);
#pragma unroll 1
    for (u32 strip = 0; strip < count * kUnitStrips && !ring.stopped(); strip += kSlotStrips, from += kFullBytes) {
      ring.copy<kFullBytes>(from, smaller(kSlotStrips, count * kUnitStrips - strip) * Strip::kStripBytes);
    }
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 first, u32 count) {
    for (u32 done = 0; done < count; done += kBatchUnits) {
      const u32 units = smaller(kBatchUnits, count - done), strips = units * kUnitStrips;
      const u32 output = (first + done) * kTileRows + ptx::thread();
      const bool has_output = ptx::thread() < units * kTileRows && output < Epilogue::kVectors;
      Element<Epilogue> epilogue;
      if (has_output) epilogue.start(c, output);

      float running = 0;
      for (u32 turn = 0; turn * kWarps < strips; turn += kRoundTurns) {
        // Strips past the end are multiplied too and then dropped: without branches or stores, the chains overlap.
        Strip round[kRoundTurns] = {};
#pragma unroll
        for (u32 n = 0; n < kRoundTurns; n += Strip::kSlotTurns) {
          if (n == 0 || (turn + n) * kWarps < strips) take_slot(ring, round + n);
        }
        if (done == 0 && turn == 0) stage_operand(c, first);
        float matmuls[kRoundTurns];
#pragma unroll
        for (u32 n = 0; n < kRoundTurns; ++n) matmuls[n] = multiply(round[n].decode(), Spot(turn, n).operand);
#pragma unroll
        for (u32 n = 0; n < kRoundTurns; ++n) accumulate(matmuls[n], Spot(turn, n), units * S::kWays, running);
      }

      sync_task();
      if (has_output) finish(c, epilogue, output);
      sync_task();
    }
  }

 private:
  // Which strip of which tile this warp has in turn `n` of the round that starts with turn `first`.
  struct Spot {
    u32 tile, part;               // the strip's number in the tile, modulo kWarps
    bool starts_tile, ends_tile;  // for this warp
    const u16* operand;           // the row of this strip's first columns that the lane names to `ldmatrix`

    MPKC_INLINE Spot(u32 first, u32 n) {
      const u16* of_lane = scratch<Scratch>().operand + (lane() / 8 * 2 + lane() % 2) * 8;
      if constexpr (constexpr u32 kTileTurns = kTileStrips / kWarps; kTileStrips % kWarps == 0) {
        // So many turns in a row lie in one tile. They share a division, and their offsets are constants.
        constexpr u32 kRun = common_divisor(kTileTurns, kRoundTurns);
        const u32 run = first + n / kRun * kRun, in_tile = run % kTileTurns;
        tile = run / kTileTurns, part = warp();
        starts_tile = n % kRun == 0 && in_tile == 0, ends_tile = n % kRun == kRun - 1 && in_tile == kTileTurns - kRun;
        operand = of_lane + (in_tile * kWarps + warp()) * kStripColumns + n % kRun * kWarps * kStripColumns;
      } else {
        const u32 strip = (first + n) * kWarps + warp(), column = strip % kTileStrips;
        tile = strip / kTileStrips, part = column % kWarps;
        starts_tile = column < kWarps, ends_tile = column + kWarps >= kTileStrips;
        operand = of_lane + column * kStripColumns;
      }
    }
  };

  // A slot that is not full leaves stale bytes in the last strips.
  static MPKC_INLINE void take_slot(RingConsumer& ring, Strip* strips) {
    const Held slot = ring.acquire();
#pragma unroll
    for (u32 n = 0; n < Strip::kSlotTurns; ++n) strips[n].load(slot.data, n * kWarps + warp());
    ring.release(slot);
  }

  // An mma takes 16 rows and a tile has 8. So the even blocks of a strip go into the upper half and meet the operand's
  // even blocks in column 0, and the odd blocks go into the lower half and meet its odd blocks in column 1.
  // Lane 4r gets the sum for row r.
  static MPKC_INLINE float multiply(const Blocks& weights, const u16* operand) {
    float sums[2][4] = {};
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      u32 x[4];
      ptx::load_matrices(x, operand + half * (kStripColumns / 2));
      ptx::mma(sums[half], weights.of[2 * half], x[0], x[1]);
      ptx::mma(sums[half], weights.of[2 * half + 1], x[2], x[3]);
    }
    return (sums[0][0] + sums[0][3]) + (sums[1][0] + sums[1][3]);
  }

  // An operand of several vectors has one for each head, or for each section of the experts' outputs.
  static MPKC_INLINE u32 vector_for(u32 unit) {
    if constexpr (S::kHeads > 1) {
      return unit * kTileRows / (Epilogue::kVectors / S::kHeads);
    } else if constexpr (Operand::kVectors > 1) {
      return unit * kTileRows / S::kSectionOutputs % Operand::kVectors;
    }
    return 0;
  }

  static MPKC_INLINE void stage_operand(const Context& c, u32 first) {
    mark(c, Moment::kStreamReady);
    Scratch& shared = scratch<Scratch>();
    if (Operand::kSize + ptx::thread() < kColumns) shared.operand[Operand::kSize + ptx::thread()] = 0;
    sweep<Operand, kThreads>(c, vector_for(first), &shared.meeting, [&](u32 i, const auto& values) {
      S::MatrixOrder::place(c, i, values,
                            [&](u32 column, const auto& run) { store_bf16(shared.operand + column, run); });
    });
    constexpr bool kWarpsReadOnlyTheirOwn = !S::MatrixOrder::kShuffles && Operand::kWidth * 32 == kStripColumns &&
                                            Operand::kSize % (kWarps * kStripColumns) == 0;
    kWarpsReadOnlyTheirOwn ? ptx::sync_warp() : sync_task();
    mark(c, Moment::kInputsReady);
  }

  static MPKC_INLINE void accumulate(float matmul, Spot spot, u32 tiles, float& running) {
    running = spot.starts_tile ? matmul : running + matmul;
    if (spot.ends_tile && spot.tile < tiles && lane() % 4 == 0) {
      scratch<Scratch>().sums[spot.part][spot.tile * kTileRows + lane() / 4] = running;
    }
  }

  static MPKC_INLINE void finish(const Context& c, Element<Epilogue>& epilogue, u32 output) {
    const Scratch& shared = scratch<Scratch>();
    float accumulators[S::kWays] = {};
#pragma unroll
    for (u32 n = 0; n < S::kWays; ++n) {
      const u32 row = (ptx::thread() / kTileRows * S::kWays + n) * kTileRows + ptx::thread() % kTileRows;
#pragma unroll
      for (u32 part = 0; part < smaller(kWarps, kTileStrips); ++part) accumulators[n] += shared.sums[part][row];
    }
    Totals<Operand> totals;
#pragma unroll
    for (u32 total = 0; total < Operand::kTotals; ++total) totals.collect(total, shared.meeting);
    S::Output::template store<1>(c, output, {epilogue.finish(c, output, totals.of, accumulators)});
  }
};
