// The matmul of a batch's rows with their experts. The units of all blocks of pairs are laid end to end, and each task
// has an even share of them. The tasks never wait for each other, so no routing can stall them.
#pragma once
#include "matmul/batch_matmul.cuh"
#include "experts/expert_blocks.cuh"

template <class S>
struct GroupedMatmul : BatchMatmul<S> {
  using Base = BatchMatmul<S>;
  using Work = ExpertBlocks<S>;
  static_assert(S::kBlockPairs == kBatchRows);

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 task, u32) {
    for_each_item(task, Work::start_producing(ring, c), [&](u32 block, u32 first, u32 count) MPKC_INLINE_LAMBDA {
      Base::produce(ring, c, Work::expert(c, block) * S::kMatrixUnits + first, count);
    });
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 task, u32) {
    for_each_item(task, Work::start_running(ring, c), [&](u32 block, u32 first, u32 count) MPKC_INLINE_LAMBDA {
      Base::multiply(ring, Pairs{c.of_expert(Work::expert(c, block)), block}, first, count);
    });
    sync_task();
  }

 private:
  // Calls `visit(block, first unit, units)`.
  template <class Visit>
  static MPKC_INLINE void for_each_item(u32 task, u32 blocks, Visit visit) {
    const u32 units = blocks * S::kMatrixUnits, end = u64(task + 1) * units / S::kTasks;
#pragma unroll 1
    for (u32 at = u64(task) * units / S::kTasks, count; at < end; at += count) {
      count = smaller(S::kMatrixUnits - at % S::kMatrixUnits, end - at);
      visit(at / S::kMatrixUnits, at % S::kMatrixUnits, count);
    }
  }

  // As `StepRows`, with a pair as the key.
  struct Pairs {
    static constexpr bool kIsAligned = S::kOperandParts == 1 || S::kColumns % 32 == 0;

    const Context c;
    const u32 block;

    MPKC_INLINE u32 find(u32 m) const {
      const u32 pair = Work::pair(c, block, m);
      return pair < Work::kMostPairs ? pair : Base::kNoRow;
    }
    MPKC_INLINE bool has_second_half() const { return ptx::warp_max(Work::pairs(c, block)) > 8; }
    MPKC_INLINE Context context(u32 pair) const { return c.at_row(pair / S::kChoices); }
    MPKC_INLINE u32 first_column(u32 pair) const { return pair % S::kOperandParts * S::kColumns; }
    MPKC_INLINE u32 output(u32 pair, u32 of_matrix) const { return Work::output_of(pair % S::kChoices, of_matrix); }
  };
};
