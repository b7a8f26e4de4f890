// What the two matmuls of a prefill share: a task takes 16 tiles of weights, and its sums have the same layout.
#pragma once
#include "commands.cuh"
#include "format.cuh"
#include "formula.cuh"

template <class S>
struct PrefillTile : Task {
  using Epilogue = typename S::Epilogue;
  using Strip = typename S::Encoding;

  static constexpr u32 kUnitTiles = 16, kRoundRows = 64, kRoundSums = kRoundRows / 2;
  static constexpr u32 kTileStrips = S::kColumns / kStripColumns;
  static constexpr u32 kTiles = ceil_div(Epilogue::kVectors, kTileRows) * S::kWays;
  static constexpr u32 kStripPanels = kStripColumns / kPrefillPanelColumns, kPanelRowBytes = 2 * kPrefillPanelColumns;
  static constexpr u32 kHeadTiles = kTiles / S::kHeads, kHeadOutputs = Epilogue::kVectors / S::kHeads;

  // The tiles of one task. They all belong to one head, so the last group of a head may have fewer than 16.
  struct Group {
    u32 head, first_tile;

    MPKC_INLINE explicit Group(u32 number)
        : head(S::kHeads > 1 ? number / ceil_div(kHeadTiles, kUnitTiles) : 0),
          first_tile(head * kHeadTiles + (number - head * ceil_div(kHeadTiles, kUnitTiles)) * kUnitTiles) {}
  };

  // Two slots, each with one strip of 8 tiles.
  static MPKC_INLINE void produce_weights(RingProducer& ring, const Context& c, u32 first_tile, u32 strip) {
#pragma unroll 1
    for (u32 half = 0; half < 2; ++half) {
      // Past the last tile, a slot gets that tile again, and its sums are dropped.
      const u32 tile = smaller(first_tile + half * kWarps, kTiles - 1);
      const char* strips = S::Matrix::at(c) + (u64(tile) * kTileStrips + strip) * Strip::kStripBytes;
      const u32 tiles = kHeadTiles % kUnitTiles ? smaller(kWarps, kTiles - tile) : kWarps;
      ring.gather<kWarps, Strip::kStripBytes>(strips, tiles, kTileStrips * Strip::kStripBytes, Reuse::kReadAgain);
    }
  }

  // One strip of kRows rows of the operand, with as many panels in a slot as fit.
  template <u32 kRows>
  static MPKC_INLINE void produce_operand(RingProducer& ring, const Context& c, u32 first_row, u32 head, u32 strip) {
    constexpr u32 kSlotPanels = kPrefillRows / kRows;
    const u32 column = (head * kTileStrips + strip) * kStripColumns;
    const char* panels = reinterpret_cast<const char*>(S::Operand::at(c.at_row(first_row), column));
#pragma unroll
    for (u32 panel = 0; panel < kStripPanels; panel += kSlotPanels) {
      ring.gather<kSlotPanels, kRows * kPanelRowBytes>(panels + panel * kSlotBytes, kSlotPanels, kSlotBytes,
                                                       Reuse::kReadAgain);
    }
  }

  // Two neighbouring strips of a slot, as operand A of eight mmas.
  static MPKC_INLINE void load_pair(u32 (&weights)[kStripColumns / 16][4], const char* slot, u32 first) {
    if constexpr (Strip::kHasCodes) {
#pragma unroll
      for (u32 tile = 0; tile < 2; ++tile) {
        Strip strip;
        strip.load(slot, first + tile);
        const Blocks blocks = strip.decode();
#pragma unroll
        for (u32 block = 0; block < 16; ++block)
          weights[block / 2][block % 2 * 2 + tile] = blocks.of[block / 4][block % 4];
      }
    } else {
      const char* tile = slot + (first + lane() / 8 % 2) * kStripBytes;
#pragma unroll
      for (u32 n = 0; n < kStripColumns / 16; ++n) {
        ptx::load_matrices(weights[n], tile + (2 * n + lane() / 16) * kBlockBytes + lane() % 8 * 16);
      }
    }
  }

  // A warp's two tiles for 64 rows. `sum(j, 2 t + e)` belongs to row 8 j + lane % 4 * 2 + e and line lane / 4 of tile
  // t.
  template <class Sum>
  static MPKC_INLINE void finish_round(const Context& c, u32 first_row, u32 head, u32 first_tile, Sum sum) {
    constexpr u32 kOutputs = 2 / S::kWays;
    constexpr bool kEveryTileIsFull = kHeadOutputs * S::kWays % (kUnitTiles * kTileRows) == 0;
    Element<Epilogue> epilogues[kRoundSums / S::kWays];
#pragma unroll
    for (u32 finishing = 0; finishing < 2; ++finishing) {
#pragma unroll
      for (u32 n = 0; n < kRoundSums / S::kWays; ++n) {
        const u32 t = n % kOutputs, e = n / kOutputs % 2, j = n / kOutputs / 2;
        // Rows past the last are computed too. They have their place in every buffer, and nothing real reads them.
        const Context row = c.at_row(first_row + lane() % 4 * 2 + (8 * j + e));
        // Outputs past the last are computed as the last and not stored: a branch around them would cost registers.
        const u32 output = (first_tile / S::kWays + t) * kTileRows + lane() / 4;
        const u32 g = kEveryTileIsFull ? output : smaller(output, (head + 1) * kHeadOutputs - 1);
        if (!finishing) {
          epilogues[n].start(row, g);
          continue;
        }
        const float accumulators[2] = {sum(j, 2 * t + e), sum(j, 2 + e)};
        const float value = epilogues[n].finish(row, g, nullptr, accumulators);
        if (g == output) S::Output::template store<1>(row, g, {value});
      }
    }
  }
};
