// What the two matmuls of a prefill share: how weights and operands reach them, and what becomes of their sums.
#pragma once
#include "commands.cuh"
#include "format.cuh"
#include "formula.cuh"
#include "matmul/division.cuh"

// What a producer warp needs to know of a matmul.
struct MatmulSources {
  MatmulShape shape;
  u32 rows, choice, panel_bytes;
  const char *matrix, *operand;

  template <class S>
  static MPKC_INLINE MatmulSources of(const Context& task) {
    const Context c = task.of_subset(S::kSubset);
    return {MatmulShape::of<S>(),    c.rows(),         choice_for<S>(c.rows()),
            S::Operand::kPanelBytes, S::Matrix::at(c), reinterpret_cast<const char*>(S::Operand::start(c))};
  }

  template <class Rule, class Visit>
  MPKC_INLINE void for_each_part(u32 task, Visit visit) const {
    Division<Rule>(shape, rows, choice).for_each_part(task, visit);
  }

  // Two slots, each with up to kStrips strips of 8 tiles.
  template <class Strip, u32 kStrips>
  MPKC_INLINE void produce_weights(RingProducer& ring, const Part& part, u32 strip) const {
    const Reuse reuse = part.rows < rows ? Reuse::kReadAgain : Reuse::kReadOnce;
    const u32 bytes = (kStrips > 1 ? smaller(kStrips, part.end_strip - strip) : 1) * Strip::kStripBytes;
#pragma unroll 1
    for (u32 half = 0; half < 2; ++half) {
      // Past the last tile, a slot gets that tile again, and its sums are dropped.
      const u32 tile = smaller(shape.first_tile_of(part.group) + half * kWarps, shape.tiles - 1);
      ring.gather<kWarps, kStrips * Strip::kStripBytes>(
          matrix + (u64(tile) * shape.strips + strip) * Strip::kStripBytes, smaller(kWarps, shape.tiles - tile),
          shape.strips * Strip::kStripBytes, reuse, bytes);
    }
  }

  // One strip of the operand. Only the part's own rows are copied, so the others hold anything.
  template <u32 kMostRows>
  MPKC_INLINE void produce_operand(RingProducer& ring, const Part& part, u32 strip, u32 slot_panels) const {
    constexpr u32 kStripPanels = kStripColumns / kPanelColumns;
    const u32 first_panel = (shape.head_of(part.group) * shape.strips + strip) * kStripPanels;
#pragma unroll 1
    for (u32 panel = first_panel; panel < first_panel + kStripPanels; panel += slot_panels) {
      ring.gather<kStripPanels, kMostRows * kPanelRowBytes>(
          operand + u64(panel) * panel_bytes + part.first_row * kPanelRowBytes, slot_panels, panel_bytes,
          Reuse::kReadAgain, round_up(part.rows, 8) * kPanelRowBytes, kSlotBytes / slot_panels);
    }
  }
};

constexpr u32 kRoundRows = 64, kRoundSums = kRoundRows / 2;

template <class S>
struct PrefillTile : Task {
  using Epilogue = typename S::Epilogue;

  // One pair of the part's tiles for 64 of its rows. `sum(j, 2 t + e)` belongs to row 8 j + lane % 4 * 2 + e of those,
  // and to line lane / 4 of tile t.
  template <class Sum>
  static MPKC_INLINE void finish_round(const Context& c, const Part& part, u32 first_row, u32 pair, Sum sum) {
    // The sums leave no registers for the addresses of several stages.
    const u32 own_lane = ptx::opaque(lane()), own_row = first_row + own_lane % 4 * 2;
    const int rows_left = part.rows - own_row;
    if constexpr (S::kCuts) {
      if (!part.is_whole()) {
        u32* to = S::Partials::at(c, part.first_sum + own_row * kGroupLines + 2 * (pair * kTileRows + own_lane / 4));
#pragma unroll
        for (int n = 0; n < kRoundRows / 4; ++n) {
          const int j = n / 2, e = n % 2, row = 8 * j + e;
          if (row < rows_left) {
            ptx::store_relaxed<2>(to + row * kGroupLines, {ptx::as_bits(sum(j, e)), ptx::as_bits(sum(j, 2 + e))});
          }
        }
        return;
      }
    }
    constexpr MatmulShape kShape = MatmulShape::of<S>();
    constexpr u32 kOutputs = 2 / S::kWays, kHeadOutputs = Epilogue::kVectors / S::kHeads;
    Element<Epilogue> epilogues[kRoundSums / S::kWays];
#pragma unroll
    for (u32 finishing = 0; finishing < 2; ++finishing) {
#pragma unroll
      for (u32 n = 0; n < kRoundSums / S::kWays; ++n) {
        const u32 t = n % kOutputs, e = n / kOutputs % 2, j = n / kOutputs / 2;
        // Rows and outputs past the last are computed and not stored: a branch around them would cost registers. A
        // buffer of all rows has room for whole rounds.
        const u32 number = part.first_row + own_row + (8 * j + e);
        const Context row = c.at_row(c.subset == Subset::kAll ? number : smaller(number, c.rows() - 1));
        const u32 output = ((kShape.first_tile_of(part.group) + 2 * pair) / S::kWays + t) * kTileRows + own_lane / 4;
        const u32 g =
            kEveryTileIsFull<S> ? output : smaller(output, (kShape.head_of(part.group) + 1) * kHeadOutputs - 1);
        if (!finishing) {
          epilogues[n].start(row, g);
          continue;
        }
        const float accumulators[2] = {sum(j, 2 * t + e), sum(j, 2 + e)};
        const float value = epilogues[n].finish(row, g, nullptr, accumulators);
        if (g == output && int(8 * j + e) < rows_left) S::Output::template store<1>(row, g, {value});
      }
    }
  }
};
