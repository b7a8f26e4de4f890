// The matmul of a batch's rows with their experts. An item is one batch of tiles for one block of pairs.
#pragma once
#include "matmul/batch_matmul.cuh"
#include "experts/expert_blocks.cuh"

template <class S>
struct GroupedMatmul : BatchMatmul<S> {
  using Base = BatchMatmul<S>;
  using Work = ExpertBlocks<S>;
  using Base::kBatchTiles, Base::kBatchUnits, Base::kTileSlots;
  using typename Base::Columns, typename Base::Epilogue, typename Base::Scratch, typename Base::Strip;
  static constexpr u32 kParts = ceil_div(S::kMatrixUnits, kBatchUnits);
  static_assert(S::kBlockPairs == kBatchRows);

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 task, u32) {
    Work::template produce_items<kParts>(ring, c, task, [&](u32 expert, u32 part) MPKC_INLINE_LAMBDA {
      Base::produce(ring, c, expert * S::kMatrixUnits + part * kBatchUnits, units_of(part));
    });
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 task, u32) {
    mark(c, Moment::kInputsReady);
    Work::template run_items<kParts>(ring, c, task, [&](u32 block, u32 part) MPKC_INLINE_LAMBDA {
      const u32 pair = Work::pair(c, block, ptx::thread() / kTileRows % kBatchRows);
      const Context own = c.of_expert(Work::expert(c, block));
      multiply(ring, PairOperands<S>(c, block, 0), units_of(part) * S::kWays);
      sync_task();
      if (pair < Work::kMostPairs) finish(own.at_row(pair / S::kChoices), pair % S::kChoices, part);
      sync_task();
    });
    sync_task();
  }

 private:
  static MPKC_INLINE u32 units_of(u32 part) { return smaller(kBatchUnits, S::kMatrixUnits - part * kBatchUnits); }

  static MPKC_INLINE void multiply(RingConsumer& ring, const PairOperands<S>& operands, u32 tiles) {
    float sums[kBatchTiles][4] = {};
#pragma unroll 1
    for (u32 slot = 0; slot < kTileSlots; ++slot) {
      Columns columns;
      if (Base::has_strip(slot)) operands.fetch(columns.fragments, slot * kWarps + warp());
      StripReader<Strip> reader;
#pragma unroll
      for (u32 tile = 0; tile < kBatchTiles; ++tile) {
        if (tile >= tiles) break;
        Strip weights;
        reader.take(weights, ring, tile, tile + 1 == tiles);
        if (Base::has_strip(slot)) columns.multiply(weights.decode(), sums[tile]);
      }
    }
    Base::publish(sums);
  }

  static MPKC_INLINE void finish(const Context& row, u32 choice, u32 part) {
    constexpr u32 kUnitThreads = kBatchRows * kTileRows;
#pragma unroll 1
    for (u32 unit = ptx::thread() / kUnitThreads; unit < units_of(part); unit += kThreads / kUnitThreads) {
      const u32 g = Work::output_of(choice, (part * kBatchUnits + unit) * kTileRows + ptx::thread() % kTileRows);
      Element<Epilogue> epilogue;
      epilogue.start(row, g);
      float accumulators[S::kWays] = {};
#pragma unroll
      for (u32 n = 0; n < S::kWays * kWarps; ++n) {
        accumulators[n / kWarps] +=
            scratch<Scratch>().sums[n % kWarps][unit * S::kWays + n / kWarps][ptx::thread() % kUnitThreads];
      }
      S::Output::template store<1>(row, g, {epilogue.finish(row, g, nullptr, accumulators)});
    }
  }
};
