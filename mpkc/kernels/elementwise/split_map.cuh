// Stores a part of one long vector whose elements need reductions over all of it. Every task does those reductions for
// itself, in the same order, so all get the same bits and none waits for another.
#pragma once
#include "commands.cuh"
#include "formula.cuh"

template <class S>
struct SplitMap : Task {
  using Operand = typename S::Operand;

  struct Scratch {
    typename Totals<Operand>::Meeting meeting;
  };

  static MPKC_INLINE void run(RingConsumer&, const Context& c, u32 first, u32 count) {
    // The element's weights are fetched first, so that the wait for the operand hides their way from DRAM.
    const u32 own = first + ptx::thread();
    Element<typename S::Epilogue> element;
    if (ptx::thread() < count) element.start(c, own);

    auto& meeting = scratch<Scratch>().meeting;
    sweep<Operand, kThreads>(c, 0, &meeting, [](u32, const auto&) {});
    sync_task();
    mark(c, Moment::kInputsReady);

    Totals<Operand> totals;
#pragma unroll
    for (u32 total = 0; total < Operand::kTotals; ++total) totals.collect(total, meeting);
    if (ptx::thread() < count) S::Output::template store<1>(c, own, {element.finish(c, own, totals.of)});
    for (u32 n = own + kThreads; n < first + count; n += kThreads) {
      element.start(c, n);
      S::Output::template store<1>(c, n, {element.finish(c, n, totals.of)});
    }
    sync_task();
  }
};
