// epilogue(matrix @ operand) with wgmma. The weights are its operand A, and its N follows the rows.
//
// The ring brings the weights, 8 tiles for each group of four warps, and runs ahead of the task's waits. The operand
// comes through the operand ring, with as many panels of 32 columns in a slot as fit. L2 could not deliver
// both to every SM fast enough, so the SMs of a cluster share each copy of it. Any N gives a sum the same bits.
// All stages whose weights have one format share this code, and differ only in their sizes and their epilogues.
#pragma once
#include "matmul/prefill_tile.cuh"

template <class S>
struct PrefillMatmul : Task {
  using Strip = typename S::Encoding;

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 task, u32) {
    const MatmulSources sources = sources_of(c);
    sources.for_each_part<S>(task, [&](const Part& part) MPKC_INLINE_LAMBDA {
#pragma unroll 1
      for (u32 strip = part.first_strip; strip < part.end_strip && !ring.stopped(); strip += Strip::kSlotTurns) {
        sources.produce_weights<Strip, Strip::kSlotTurns>(ring, part, strip);
      }
    });
  }

  static MPKC_INLINE void produce_operands(RingProducer& ring, const Context& c, u32 task) {
    const MatmulSources sources = sources_of(c);
    sources.for_each_part<S>(task, [&](const Part& part) MPKC_INLINE_LAMBDA {
#pragma unroll 1
      for (u32 strip = part.first_strip; strip < part.end_strip && !ring.stopped(); ++strip) {
        sources.produce_operand<kPrefillRows>(ring, part, strip, slot_panels(part.rows));
      }
    });
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 task, u32) {
    ring.operands.open();
    const MatmulSources sources = sources_of(c);
    sources.for_each_part<S>(task, [&](const Part& part) MPKC_INLINE_LAMBDA {
      mark(c, Moment::kStreamReady);
      Sums sums = {};
      multiply_narrowest<64, 128, 160, 192, 224, 256>(ring, part, sums);
      mark(c, Moment::kInputsReady);
      // Moving the next sums to the front keeps them in registers without four copies of the code.
#pragma unroll 1
      for (u32 row = 0; row < part.rows; row += kRoundRows) {
        Part own = part;
        own.group = ptx::opaque(own.group);
        with_own_stage(c, [&]<class Own>(Own) MPKC_INLINE_LAMBDA {
          PrefillTile<Own>::finish_round(c.of_subset(Own::kSubset), own, row, ptx::opaque(warp()),
                                         [&](u32 j, u32 n) { return sums[4 * j + n]; });
        });
#pragma unroll
        for (u32 n = kRoundSums; n < kPrefillRows / 2; ++n) sums[n - kRoundSums] = sums[n];
      }
    });
    sync_task();
  }

 private:
  using Sums = float[kPrefillRows / 2];

  template <class Visit>
  static MPKC_INLINE void with_own_stage(const Context& c, Visit visit) {
    S::Entry::with_stage(c.stage, [&]<class Kind, class Own>(Kind, Own own) MPKC_INLINE_LAMBDA {
      if constexpr (Own::kCode == S::kCode) visit(own);
    });
  }

  static MPKC_INLINE MatmulSources sources_of(const Context& c) {
    MatmulSources sources = {};
    with_own_stage(c, [&]<class Own>(Own) MPKC_INLINE_LAMBDA { sources = MatmulSources::of<Own>(c); });
    return sources;
  }

  static MPKC_INLINE constexpr u32 slot_panels(u32 rows) { return rows <= 64 ? 4 : rows <= 128 ? 2 : 1; }

  template <u32 kRows, u32... kWider>
  static MPKC_INLINE void multiply_narrowest(RingConsumer& ring, const Part& part, Sums& sums) {
    if constexpr (kRows < kPrefillRows) {
      if (part.rows > kRows) return multiply_narrowest<kWider...>(ring, part, sums);
    }
    ptx::pin<kRows>(sums);
    if constexpr (Strip::kHasCodes) {
      multiply_codes<kRows>(ring, part.end_strip - part.first_strip, sums);
    } else {
      multiply<kRows>(ring, part.end_strip - part.first_strip, sums);
    }
    ptx::pin<kRows>(sums);
  }

  template <u32 kRows>
  static constexpr u32 kSlotMmas = slot_panels(kRows) * kPanelColumns / 16;

  template <u32 kRows>
  static MPKC_INLINE ptx::SharedMatrix operand_of(Held slot, u32 mma) {
    constexpr u32 kPanelMmas = kPanelColumns / 16;
    const u32 offset = mma / kPanelMmas * (kSlotBytes / slot_panels(kRows)) + mma % kPanelMmas * 32;
    return ptx::SharedMatrix::swizzled(slot.data, offset);
  }

  // The tensor cores read both from shared memory. Many rows keep them busy by freeing each slot one turn late.
  template <u32 kRows>
  static MPKC_INLINE void multiply(RingConsumer& ring, u32 strips, Sums& sums) {
    constexpr bool kOverlaps = kRows > 128;
    Held weights, operand;
#pragma unroll 1
    for (u32 strip = 0; strip < strips; ++strip) {
      const Held earlier_weights = weights, first = ring.acquire(), second = ring.acquire();
      weights = warp() < 4 ? first : second;
      ring.release(warp() < 4 ? second : first);
#pragma unroll
      for (u32 done = 0; done < kStripColumns / 16; done += kSlotMmas<kRows>) {
        const Held earlier = operand;
        operand = ring.operands.acquire();
        ptx::begin_wide_mmas();
#pragma unroll
        for (u32 n = 0; n < kSlotMmas<kRows>; ++n) {
          const ptx::SharedMatrix tiles{weights.data, kBlockBytes, kStripBytes, (done + n) * 2 * kBlockBytes};
          ptx::wide_mma<kRows>(sums, tiles, operand_of<kRows>(operand, n));
        }
        ptx::commit_wide_mmas();
        if (done > 0 || (kOverlaps && strip > 0)) {
          ptx::wait_for_wide_mmas<1>();
          ring.operands.release(earlier);
          if (done == 0) ring.release(earlier_weights);
        }
      }
      if constexpr (!kOverlaps) ptx::wait_for_wide_mmas<0>(), ring.operands.release(operand), ring.release(weights);
    }
    if constexpr (kOverlaps) ptx::wait_for_wide_mmas<0>(), ring.operands.release(operand), ring.release(weights);
  }

  // Codes are decoded into registers. ptxas lets no `wgmma`s overlap if those change before all have ended, so only the
  // next strip's way out of shared memory is hidden. The other group of warps can fill the gap that is left.
  template <u32 kRows>
  static MPKC_INLINE void multiply_codes(RingConsumer& ring, u32 strips, Sums& sums) {
    Held halves[2];
    const auto load = [&](u32 strip) MPKC_INLINE_LAMBDA {
      const u32 turn = strip % Strip::kSlotTurns;
      if (turn == 0) halves[0] = ring.acquire(), halves[1] = ring.acquire();
      const StripPair<Strip> codes(warp() < 4 ? halves[0].data : halves[1].data,
                                   warp() % 4 * 2 * Strip::kSlotTurns + turn, Strip::kSlotTurns * Strip::kStripBytes);
      if (turn + 1 == Strip::kSlotTurns || strip + 1 == strips) ring.release(halves[0]), ring.release(halves[1]);
      return codes;
    };
    if (strips == 0) return;
    StripPair<Strip> codes = load(0);
#pragma unroll 1
    for (u32 strip = 0; strip < strips; ++strip) {
      const TilePair weights = codes.decode();
      Held operand;
#pragma unroll
      for (u32 done = 0; done < kStripColumns / 16; done += kSlotMmas<kRows>) {
        const Held earlier = operand;
        operand = ring.operands.acquire();
        ptx::begin_wide_mmas();
#pragma unroll
        for (u32 n = 0; n < kSlotMmas<kRows>; ++n) {
          ptx::wide_mma<kRows>(sums, weights.of[done + n], operand_of<kRows>(operand, n));
        }
        ptx::commit_wide_mmas();
        if (done > 0) ptx::wait_for_wide_mmas<1>(), ring.operands.release(earlier);
      }
      if (strip + 1 < strips) codes = load(strip + 1);
      ptx::wait_for_wide_mmas<0>();
      ring.operands.release(operand);
    }
  }
};
