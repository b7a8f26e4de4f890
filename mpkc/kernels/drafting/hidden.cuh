// Vectors that are kept for each position, in BF16. A layer's page is [position][element].
//
// They are read only in a later step than the one that wrote them, so the events that end a step order them.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "state.cuh"

template <class Part, u32 kSize>
MPKC_INLINE u16* kept_vector(const Context& c, u32 position) {
  const u32 page = Part::table(c)[position / kPageTokens];
  return reinterpret_cast<u16*>(Part::layer(c) + page * Part::kUnitBytes) + position % kPageTokens * kSize;
}

template <class S>
struct KeepVector : Task {
  using F = typename S::Input;

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    if (!S::KeptIn::has(task.iteration)) return;
    const Range rows = rows_of<S>(task, first, count);
#pragma unroll 1
    for (u32 row = rows.first; row < rows.end; ++row) {
      const Context c = task.at_row(row);
      u16* vector = kept_vector<typename S::State, F::kSize>(c, c.position() + S::kAhead);
      sweep<F, kThreads>(c, 0, nullptr, [&](u32 i, const auto& values) { store_bf16(vector + i, values); });
      mark(c, Moment::kInputsReady);
    }
    sync_task();
  }
};

template <class S>
struct RecallVectors : Task {
  using Part = typename S::State;
  static constexpr u32 kQuads = S::kVectors * S::kSize / 4, kAtOnce = smaller(10, ceil_div(kQuads, kThreads));

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    const Range rows = rows_of<S>(task, first, count);
#pragma unroll 1
    for (u32 row = rows.first; row < rows.end; ++row) {
      mark(task, Moment::kInputsReady);
#pragma unroll 1
      for (u32 quad = ptx::thread(); quad < kQuads; quad += kAtOnce * kThreads) copy(task.at_row(row), quad);
    }
    sync_task();
  }

 private:
  static MPKC_INLINE void copy(const Context& c, u32 first_quad) {
    const u16* first = kept_vector<Part, S::kSize>(c, c.position());
    const u64 layer_elements = Part::layer_bytes(c) / 2;
    Words<2> pairs[kAtOnce];
#pragma unroll
    for (u32 n = 0; n < kAtOnce; ++n) {
      const u32 i = 4 * smaller(first_quad + n * kThreads, kQuads - 1);
      const u16* from = first + i / S::kSize * layer_elements + i % S::kSize;
      ptx::load_relaxed(pairs[n].word, reinterpret_cast<const u32*>(from));
    }
#pragma unroll
    for (u32 n = 0; n < kAtOnce; ++n) {
      float values[4];
#pragma unroll
      for (u32 e = 0; e < 4; ++e) values[e] = ptx::as_float(pairs[n].word[e / 2] >> e % 2 * 16 << 16);
      if (const u32 quad = first_quad + n * kThreads; quad < kQuads) S::Output::store(c, 4 * quad, values);
    }
  }
};
