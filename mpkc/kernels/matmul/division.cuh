// How the tasks of a prefill's matmul share a step. `Division` in prefill.py is the same rule, and explains it.
#pragma once
#include "storage.cuh"

constexpr u32 kGroupTiles = 16, kGroupLines = kGroupTiles * kTileRows;

// Some strips of an item.
struct Part {
  u32 head, first_tile;
  u32 first_row, rows;
  u32 first_strip, end_strip;
  bool is_whole;
  u32 place;  // of its sums, unless it is whole
};

template <class S>
struct Division {
  static constexpr u32 kTileStrips = ceil_div(S::kColumns, kStripColumns);
  static constexpr u32 kTiles = ceil_div(S::Epilogue::kVectors, kTileRows) * S::kWays;
  static constexpr u32 kHeadTiles = kTiles / S::kHeads, kHeadOutputs = S::Epilogue::kVectors / S::kHeads;
  static constexpr u32 kHeadGroups = ceil_div(kHeadTiles, kGroupTiles), kGroups = S::kHeads * kHeadGroups;

  u32 rows, blocks, block_rows, whole_items, cut_items, task_strips;

  MPKC_INLINE explicit Division(const Context& c) : rows(c.rows()), blocks(ceil_div(rows, S::kBlockRows)) {
    const u32 rest = kGroups * blocks % S::kSms;
    block_rows = round_up(ceil_div(rows, larger(blocks, 1)), S::kRowGrain);
    task_strips = larger(ceil_div(rest * kTileStrips, S::kSms), larger(S::kFewestStrips, kTileStrips / S::kMostParts));
    cut_items = S::kCuts && task_strips + S::kCutCost < kTileStrips ? rest : 0;
    whole_items = kGroups * blocks - cut_items;
  }

  static MPKC_INLINE u32 head_of(u32 group) { return S::kHeads > 1 ? group / kHeadGroups : 0; }
  static MPKC_INLINE u32 first_tile_of(u32 group) {
    return head_of(group) * kHeadTiles + (group - head_of(group) * kHeadGroups) * kGroupTiles;
  }

  // Items that share their tiles are neighbours, and meet in L2.
  template <class Visit>
  MPKC_INLINE void for_each_part(u32 task, Visit visit) const {
    const u32 end = smaller((task + 1) * task_strips, cut_items * kTileStrips);
#pragma unroll 1
    for (u32 whole = task, at = task * task_strips; whole < whole_items || at < end;) {
      const bool is_whole = !S::kCuts || whole < whole_items;
      const u32 cut = at / kTileStrips, item = is_whole ? whole : whole_items + cut;
      const u32 first = is_whole ? 0 : at % kTileStrips;
      const u32 stop = is_whole ? kTileStrips : smaller(kTileStrips, first + end - at);
      const u32 group = item / blocks, first_row = item % blocks * block_rows;
      is_whole ? whole += S::kSms : at += stop - first;
      visit(Part{head_of(group), first_tile_of(group), first_row, smaller(block_rows, rows - first_row), first, stop,
                 is_whole, task + cut});
    }
  }

  // A row's sums in one place, as [pair of tiles][line][tile of the pair].
  MPKC_INLINE u32* partial_sums(const Context& c, u32 place, u32 row_in_block) const {
    return S::Partials::at(c.at_row(0), (place * block_rows + row_in_block) * kGroupLines);
  }
};
