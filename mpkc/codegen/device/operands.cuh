// The operands of matmuls of many rows, which other tasks store in BF16, in the order in which tensor cores take them.
#pragma once
#include "storage.cuh"

// Where a matmul wants each element of its operand. `place` calls `store(column, values)` for runs of the elements.
struct InOrder {
  static constexpr bool kShuffles = false;

  template <int kCount, class Store>
  static MPKC_INLINE void place(const Context&, u32 i, const float (&values)[kCount], Store store) {
    store(i, values);
  }
};

template <class Table>
struct ColumnOrder {
  static constexpr bool kShuffles = true;

  template <int kCount, class Store>
  static MPKC_INLINE void place(const Context& c, u32 i, const float (&values)[kCount], Store store) {
    Words<kCount> columns;
    Table::fetch(columns, c, i);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const float one[1] = {values[n]};
      store(columns.word[n], one);
    }
  }
};

// [panel of columns][row][column], so any range of rows of a panel is one run of bytes, and a task that has one row
// writes whole sectors.
template <class Where, u32 kRows, class Order = InOrder>
struct PrefillOperand {
  static constexpr u32 kPanelBytes = kRows * kPanelRowBytes;

  static MPKC_INLINE u16* start(const Context& c) { return reinterpret_cast<u16*>(Where::start(c)); }
  static MPKC_INLINE u16* at(const Context& c, u32 column) {
    return start(c) + (column / kPanelColumns * (kRows * kPanelColumns) + in_panel(c.row, column % kPanelColumns));
  }

  template <int kCount>
  static MPKC_INLINE void store(const Context& c, u32 i, const float (&values)[kCount]) {
    Order::place(c, i, values, [&](u32 column, const auto& run) { store_bf16(at(c, column), run); });
  }
};

// [32 columns][row][lane of the row][block], so that a lane's 16 bytes lie together, and a warp reads whole lines.
//
// BF16 has no bits to spare for a tag. Instead an element has arrived when it is not +0, which is stored as -0. Steps
// take turns between two halves, and whoever stores an element clears it in the other half. The events that end a step
// order that after the last step's reads, and before the next step's.
template <class Where, u32 kRows, u32 kRowWords, bool kTagged, class Order = InOrder>
struct BatchOperand {
  static constexpr bool kIsTagged = kTagged;
  static constexpr u32 kMinusZeros = 0x80008000;

  static MPKC_INLINE u32* row(const Context& c) { return row_in_half(c, c.step); }
  static MPKC_INLINE constexpr u32 word_of(u32 column) {
    return column / 32 * (16 * kRows) + column % 8 / 2 * 4 + column % 32 / 8;
  }

  template <u32 kCount>
  static MPKC_INLINE bool arrived(const u32 (&words)[kCount]) {
    if constexpr (!kTagged) return true;
    u32 least = words[0];
#pragma unroll
    for (u32 n = 1; n < kCount; ++n) least = ptx::smaller_halves(least, words[n]);
    return (least & 0xffff) && (least >> 16);
  }

  template <int kCount>
  static MPKC_INLINE void store(const Context& c, u32 i, const float (&values)[kCount]) {
    Order::place(c, i, values, [&](u32 column, const auto& run) { store_run(c, column, run); });
  }

 private:
  static MPKC_INLINE u32* row_in_half(const Context& c, u32 step) {
    return Where::start(c) + (kTagged ? step % 2 * (kRows * kRowWords) : 0) + c.row * 16;
  }

  template <int kCount>
  static MPKC_INLINE void store_run(const Context& c, u32 column, const float (&values)[kCount]) {
#pragma unroll
    for (int n = 0; n < kCount; n += 2) {
      u32 word = ptx::to_bf16x2(values[n], kCount > 1 ? values[(n + 1) % kCount] : 0);
      word |= (word & 0xffff ? 0 : kMinusZeros & 0xffff) | (word >> 16 ? 0 : kMinusZeros & ~0xffff);
#pragma unroll
      for (u32 later = 0; later <= kTagged; ++later, word = 0) {
        u32* to = row_in_half(c, c.step + later) + word_of(column + n);
        if constexpr (kCount == 1) {
          ptx::store_half_relaxed(reinterpret_cast<u16*>(to) + column % 2, u16(word));
        } else {
          ptx::store_relaxed<1>(to, {word});
        }
      }
    }
  }
};
