// Stores a formula. A thread takes each vector of size 1, and a warp each longer one. Where there are too few rows to
// keep the warps busy, they share a long vector.
#pragma once
#include "commands.cuh"
#include "formula.cuh"

template <class S>
struct Map : Task {
  using F = typename S::Formula;
  static constexpr u32 kTeam = F::kSize == 1 ? 1 : F::kSize <= 512 || S::kRows > kBatchRows ? 32 : kThreads;

  struct Scratch {
    typename Totals<F>::Meeting meeting;
  };

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    const bool by_row = task.entry != Entry::kSingle;
    const u32 unit_vectors = by_row ? F::kVectors : 1;
    const u32 end = smaller((first + count) * unit_vectors, task.rows() * F::kVectors);
#pragma unroll 1
    for (u32 n = first * unit_vectors + ptx::thread() / kTeam; n < end; n += kThreads / kTeam) {
      const Context c = task.at_row(by_row ? n / F::kVectors : 0);
      const u32 g = by_row ? n % F::kVectors : n;
      if constexpr (kTeam == 1) {
        Element<F> element;
        element.start(c, g);
        S::Output::template store<1>(c, g, {element.finish(c, g)});
      } else {
        sweep<F, kTeam>(c, g, &scratch<Scratch>().meeting, [&](u32 i, const auto& values) {
          if (!S::kReduces) S::Output::store(c, g * F::kSize + i, values);
          if (S::kReduces && i == 0) S::Output::template store<1>(c, g, {values[0]});
        });
        if (kTeam == kThreads) sync_task();
      }
    }
    mark(task, Moment::kInputsReady);
    sync_task();
  }
};
