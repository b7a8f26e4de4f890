// How the tasks of a prefill's matmul share a step. `Division` in division.py is the same rule, and explains it.
#pragma once
#include "functions.cuh"
#include "storage.cuh"

constexpr u32 kGroupTiles = 16, kGroupLines = kGroupTiles * kTileRows;

// A hex digit for each number of grains of rows, from 1 on: the grains of a block less one, and 8 if it cuts.
template <u64... kDigits>
struct Choices {
  static MPKC_INLINE u32 at(u32 number) {
    u32 word = 0;
    return u32(((number / 16 == word++ ? kDigits : 0) | ...) >> number % 16 * 4) & 15;
  }
};

// A matmul's sizes. They are values, so that several stages can share their code.
struct MatmulShape {
  u32 strips, tiles, heads, head_tiles, head_groups;

  template <class S>
  static MPKC_INLINE constexpr MatmulShape of() {
    const u32 tiles = ceil_div(S::Epilogue::kVectors, kTileRows) * S::kWays, head_tiles = tiles / S::kHeads;
    return {ceil_div(S::kColumns, kStripColumns), tiles, S::kHeads, head_tiles,
            round_up(ceil_div(head_tiles, kGroupTiles), S::kCluster)};
  }

  MPKC_INLINE constexpr u32 groups() const { return heads * head_groups; }
  MPKC_INLINE u32 head_of(u32 group) const { return heads > 1 ? Divisor(head_groups).into(group) : 0; }
  MPKC_INLINE u32 first_tile_of(u32 group) const {
    return head_of(group) * head_tiles + (group - head_of(group) * head_groups) * kGroupTiles;
  }
};

template <class S>
constexpr bool kEveryTileIsFull = S::Epilogue::kVectors / S::kHeads * S::kWays % (S::kCluster * kGroupLines) == 0;

template <class S>
MPKC_INLINE u32 choice_for(u32 rows) {
  return S::DivisionChoices::at((larger(rows, 1) - 1) / S::kRowGrain);
}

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
  static constexpr u32 kCluster = Rule::kCluster;

  u32 rows, strips, block_rows, blocks, whole_items, cut_items, item_parts;

  MPKC_INLINE Division(const MatmulShape& shape, u32 rows, u32 choice)
      : rows(rows), strips(shape.strips), block_rows((choice % 8 + 1) * Rule::kRowGrain) {
    blocks = Divisor(block_rows).into(rows + block_rows - 1);
    cut_items = choice >= 8 ? shape.groups() * blocks % Rule::kSms : 0;
    whole_items = shape.groups() * blocks - cut_items;
    item_parts = smaller(Divisor(larger(cut_items, 1)).into(Rule::kSms),
                         smaller(strips / Rule::kFewestStrips, Rule::kMostParts));
  }

  // Items that share their tiles are neighbours, and meet in L2.
  MPKC_INLINE u32 item(u32 group, u32 block) const {
    return (group / kCluster * blocks + block) * kCluster + group % kCluster;
  }

  MPKC_INLINE u32 first_sum(u32 task) const { return task * block_rows * kGroupLines; }

  template <class Visit>
  MPKC_INLINE void for_each_part(u32 task, Visit visit) const {
    // Where items are cut, the whole ones fill their turns.
#pragma unroll 1
    for (u32 turn = task; turn < whole_items + cut_items * item_parts; turn += Rule::kSms) {
      const bool is_whole = turn < whole_items;
      const u32 part = is_whole ? 0 : Divisor(cut_items).into(task), item = turn - part * cut_items;
      const Divisor in_parts(is_whole ? 1 : item_parts);
      const u32 groups = Divisor(blocks).into(item / kCluster);
      const u32 first_row = (item / kCluster - groups * blocks) * block_rows;
      visit(Part{groups * kCluster + item % kCluster, first_row, smaller(block_rows, rows - first_row),
                 in_parts.into(part * strips), in_parts.into((part + 1) * strips), is_whole ? ~0u : first_sum(task)});
    }
  }
};
