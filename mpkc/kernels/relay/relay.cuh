// The residual between hosts lies in the request, as FP32 [row][element]. A host that receives and sends uses the one
// place for both: a row's result depends on all that was received for that row, and so is written after those reads.
#pragma once
#include "commands.cuh"
#include "formula.cuh"

template <u32 kSize>
MPKC_INLINE u32* residual_of(const Context& c) {
  return c.launch.request + c.launch.residual + c.row * kSize;
}

template <class S>
struct ReceiveRows : Task {
  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    const Range rows = rows_of<S>(task, first, count);
    mark(task, Moment::kInputsReady);
#pragma unroll 1
    for (u32 row = rows.first; row < rows.end; ++row) {
      const Context c = task.at_row(row);
#pragma unroll 1
      for (u32 i = 4 * ptx::thread(); i < S::kSize; i += 4 * kThreads) {
        Words<4> loaded;
        ptx::load_relaxed(loaded.word, residual_of<S::kSize>(c) + i);
        const float values[4] = {loaded[0], loaded[1], loaded[2], loaded[3]};
        S::Output::store(c, i, values);
      }
    }
    sync_task();
  }
};

template <class S>
struct SendRows : Task {
  using F = typename S::Input;

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    const Range rows = rows_of<S>(task, first, count);
#pragma unroll 1
    for (u32 row = rows.first; row < rows.end; ++row) {
      const Context c = task.at_row(row);
      sweep<F, kThreads>(c, 0, nullptr, [&](u32 i, const auto& values) {
#pragma unroll
        for (u32 e = 0; e < F::kWidth; ++e) residual_of<F::kSize>(c)[i + e] = ptx::as_bits(values[e]);
      });
      mark(c, Moment::kInputsReady);
    }
    sync_task();
  }
};
