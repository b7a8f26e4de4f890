// Stores a formula. A thread takes each vector of size 1, a warp each short one, and all warps share a long one.
#pragma once
#include "commands.cuh"
#include "formula.cuh"

template <class S>
struct Map : Task {
  using F = typename S::Formula;
  static constexpr u32 kTeam = F::kSize == 1 ? 1 : F::kSize <= 512 ? 32 : kThreads;

  struct Scratch {
    typename Totals<F>::Meeting meeting;
  };

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    const bool by_row = task.entry != Entry::kSingle;
    Range vectors{first, first + count};
    if (by_row) {
      const Range rows = rows_of<S>(task, first, count);
      vectors = {larger(rows.first, S::kSkipsDecodingRows ? task.first_prompt() : 0) * F::kVectors,
                 rows.end * F::kVectors};
    }
    if constexpr (kTeam == 1) {
#pragma unroll 1
      for (u32 n = vectors.first + ptx::thread(); n < vectors.end; n += kThreads) {
        const Context c = task.at_row(by_row ? n / F::kVectors : 0);
        const u32 g = by_row ? n % F::kVectors : n;
        Element<F> element;
        element.start(c, g);
        S::Output::template store<1>(c, g, {element.finish(c, g)});
      }
    } else {
      constexpr u32 kAtOnce = S::kRows <= kPrefillRows ? 1 : kTeam == 32 ? 4 : 2;
      sweep_each<F, kTeam, kAtOnce>(task, vectors, [](auto& sweep, const Context& c, u32 g) MPKC_INLINE_LAMBDA {
        sweep.finish(c, g, &scratch<Scratch>().meeting, [&](u32 i, const auto& values) {
          if (!S::kReduces) S::Output::store(c, g * F::kSize + i, values);
          if (S::kReduces && i == 0) S::Output::template store<1>(c, g, {values[0]});
        });
        if (kTeam == kThreads) sync_task();
      });
    }
    if (!by_row || vectors.first < vectors.end) mark(task, Moment::kInputsReady);
    sync_task();
  }
};
