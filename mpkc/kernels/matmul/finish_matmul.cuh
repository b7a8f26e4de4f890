// Adds up the parts of the items that a prefill's matmul has cut, and runs the epilogue on them. A warp takes one group
// of tiles for one row, and several such at once, so that their loads overlap.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "matmul/division.cuh"

template <class S>
struct FinishMatmul : Task {
  using Work = Division<S>;
  static constexpr u32 kHeadOutputs = S::Epilogue::kVectors / S::kHeads;
  static constexpr u32 kAtOnce = 4, kPartsAtOnce = 4, kOutputs = 2 / S::kWays;

  static MPKC_INLINE void run(RingConsumer&, const Context& c, u32 first, u32 count) {
    const Range rows = rows_of<S>(c, first, count);
    if (rows.first == rows.end) return;
    const Work work(shape(), c.rows(), choice_for<S>(c.rows()));
    if (work.cut_items == 0) return;
    mark(c, Moment::kInputsReady);
    const u32 first_group = Divisor(work.blocks).into(work.whole_items / S::kCluster) * S::kCluster;
    const u32 groups = shape().groups() - first_group;
    const u32 end = (rows.end - rows.first) * groups;
#pragma unroll 1
    for (u32 start = warp(); start < end; start += kAtOnce * kWarps) {
      Lines lines[kAtOnce];
#pragma unroll
      for (u32 k = 0; k < kAtOnce; ++k) {
        const u32 n = smaller(start + k * kWarps, end - 1), row = Divisor(groups).into(n);
        lines[k].start(c.at_row(rows.first + row), work, first_group + n - row * groups);
        if (start + k * kWarps >= end) lines[k].parts = 0;
      }
#pragma unroll 1
      for (u32 part = 0; part < work.item_parts; part += kPartsAtOnce) {
        add_parts(lines, part, work.first_sum(work.cut_items));
      }
#pragma unroll
      for (u32 k = 0; k < kAtOnce; ++k) {
        if (lines[k].parts > 0) lines[k].finish(c.at_row(lines[k].row));
      }
    }
    sync_task();
  }

 private:
  static MPKC_INLINE constexpr MatmulShape shape() { return MatmulShape::of<S>(); }

  // A lane has two neighbouring lines of a pair of tiles. Sum 2 e + t is of line e of tile t.
  struct Lines {
    u32 row, group, parts;  // no parts if the item is whole
    const u32* first_part;
    float sums[4] = {};
    Element<typename S::Epilogue> epilogues[kOutputs][2];

    MPKC_INLINE void start(const Context& c, const Work& work, u32 own_group) {
      row = c.row, group = own_group;
      const u32 block = Divisor(work.block_rows).into(row), item = work.item(group, block);
      const u32 first_task = larger(item, work.whole_items) - work.whole_items;
      parts = item < work.whole_items ? 0 : work.item_parts;
      first_part = S::Partials::at(
          c.at_row(0), work.first_sum(first_task) + (row - block * work.block_rows) * kGroupLines + 4 * lane());
#pragma unroll
      for (u32 n = 0; n < 2 * kOutputs; ++n) epilogues[n / 2][n % 2].start(c, real(n / 2, n % 2));
    }

    MPKC_INLINE void finish(const Context& c) {
#pragma unroll
      for (u32 t = 0; t < kOutputs; ++t) {
        float values[2];
#pragma unroll
        for (u32 e = 0; e < 2; ++e) {
          const float accumulators[2] = {sums[2 * e + t], sums[2 * e + 1]};
          values[e] = epilogues[t][e].finish(c, real(t, e), nullptr, accumulators);
        }
        store_within<typename S::Output, kHeadOutputs>(c, head_start(), output(t) - head_start(), values);
      }
    }

    MPKC_INLINE u32 head_start() const { return shape().head_of(group) * kHeadOutputs; }
    MPKC_INLINE u32 output(u32 t) const {
      return ((shape().first_tile_of(group) + lane() / 4 * 2) / S::kWays + t) * kTileRows + lane() % 4 * 2;
    }
    MPKC_INLINE u32 real(u32 t, u32 e) const {
      return kEveryTileIsFull<S> ? output(t) + e : smaller(output(t) + e, head_start() + kHeadOutputs - 1);
    }
  };

  static MPKC_INLINE void add_parts(Lines (&lines)[kAtOnce], u32 first, u32 stride) {
    Words<4> loaded[kAtOnce][kPartsAtOnce] = {};
#pragma unroll
    for (u32 n = 0; n < kAtOnce * kPartsAtOnce; ++n) {
      const u32 k = n / kPartsAtOnce, part = first + n % kPartsAtOnce;
      if (part < lines[k].parts)
        ptx::load_relaxed(loaded[k][n % kPartsAtOnce].word, lines[k].first_part + part * stride);
    }
#pragma unroll
    for (u32 n = 0; n < 4 * kAtOnce * kPartsAtOnce; ++n) {
      const u32 k = n / 4 / kPartsAtOnce;
      lines[k].sums[n % 4] += loaded[k][n / 4 % kPartsAtOnce][n % 4];
    }
  }
};
