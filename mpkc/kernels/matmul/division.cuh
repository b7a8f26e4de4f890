// How the tasks of a prefill's matmul share a step. `Division` in prefill.py is the same rule, and explains it.
#pragma once
#include "functions.cuh"
#include "storage.cuh"

constexpr u32 kGroupTiles = 16, kGroupLines = kGroupTiles * kTileRows;

// A matmul's sizes. They are values, so that several stages can share their code.
struct MatmulShape {
  u32 strips, tiles, heads, head_tiles, head_groups;
  bool cuts;

  template <class S>
  static MPKC_INLINE constexpr MatmulShape of() {
    const u32 tiles = ceil_div(S::Epilogue::kVectors, kTileRows) * S::kWays, head_tiles = tiles / S::kHeads;
    return {ceil_div(S::kColumns, kStripColumns), tiles,   S::kHeads, head_tiles,
            ceil_div(head_tiles, kGroupTiles),    S::kCuts};
  }

  MPKC_INLINE constexpr u32 groups() const { return heads * head_groups; }
  MPKC_INLINE u32 head_of(u32 group) const { return heads > 1 ? Divisor(head_groups).into(group) : 0; }
  MPKC_INLINE u32 first_tile_of(u32 group) const {
    return head_of(group) * head_tiles + (group - head_of(group) * head_groups) * kGroupTiles;
  }
};

// Some strips of an item.
struct Part {
  u32 group, first_row, rows;
  u32 first_strip, end_strip;
  u32 first_sum;  // where an item that is cut has this part's sums, as [row][pair of tiles][line][tile of the pair]

  MPKC_INLINE bool is_whole() const { return first_sum == ~0u; }
};

// `Rule` is any of the stages.
template <class Rule>
struct Division {
  u32 rows, strips, blocks, block_rows, whole_items, cut_items, task_strips;

  MPKC_INLINE Division(const MatmulShape& shape, u32 rows)
      : rows(rows), strips(shape.strips), blocks(ceil_div(rows, Rule::kBlockRows)) {
    const u32 items = shape.groups() * blocks, rest = items % Rule::kSms;
    block_rows = round_up(Divisor(larger(blocks, 1)).into(rows + blocks - (rows > 0)), Rule::kRowGrain);
    task_strips = larger(ceil_div(rest * strips, Rule::kSms), larger(Rule::kFewestStrips, strips / Rule::kMostParts));
    cut_items = shape.cuts && task_strips + Rule::kCutCost < strips ? rest : 0;
    whole_items = items - cut_items;
  }

  MPKC_INLINE u32 first_sum(u32 task, u32 cut_item) const { return (task + cut_item) * block_rows * kGroupLines; }

  // Items that share their tiles are neighbours, and meet in L2.
  template <class Visit>
  MPKC_INLINE void for_each_part(u32 task, Visit visit) const {
    const u32 end = smaller((task + 1) * task_strips, cut_items * strips);
#pragma unroll 1
    for (u32 whole = task, at = task * task_strips; whole < whole_items || at < end;) {
      const bool is_whole = whole < whole_items;
      const u32 cut = Divisor(strips).into(at), item = is_whole ? whole : whole_items + cut;
      const u32 first = is_whole ? 0 : at - cut * strips, stop = is_whole ? strips : smaller(strips, first + end - at);
      const u32 group = Divisor(blocks).into(item), first_row = (item - group * blocks) * block_rows;
      is_whole ? whole += Rule::kSms : at += stop - first;
      visit(Part{group, first_row, smaller(block_rows, rows - first_row), first, stop,
                 is_whole ? ~0u : first_sum(task, cut)});
    }
  }
};
