// Puts the keys and values of a prefill's prompts, or of a drafter that follows, into the cache. A warp takes one head
// of one row.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "attention/cache.cuh"

template <class S>
struct Append : Task {
  using Cache = typename S::Cache;
  using Scratch = u16[Cache::kIsFp8 ? kWarps * Cache::kPaddedSize : 1];  // a vector for each warp, in blocks

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    Range rows = rows_of<S>(task, first, count);
    if (S::kIsAttended) rows.first = larger(rows.first, task.first_prompt());
    if (rows.first >= rows.end) return;
    mark(task, Moment::kInputsReady);
    store<typename S::Keys, 0>(task, rows);
    if constexpr (!Cache::kIsLatent) store<typename S::Values, 1>(task, rows);
#pragma unroll 1
    for (u32 row = rows.first; S::kIsAttended && row < rows.end; ++row) {
      if (const Context c = task.at_row(row); c.row_in_span() + 1 == c.span_rows()) clear_stale_values(c);
    }
    sync_task();
  }

 private:
  // Attention multiplies the values after a span's last row, up to the end of their page, by zero. The sequence that
  // had the page before may have left NaN there. In FP8, only a factor can be NaN.
  static MPKC_INLINE void clear_stale_values(const Context& last) {
    constexpr u32 kBlocks = Cache::kIsFp8 ? 1 : Cache::kPaddedValueSize / 8;
    const u32 end = round_up(last.position() + 1, kPageTokens);
#pragma unroll 1
    for (u32 position = last.position() + 1 + ptx::thread() % 8; position < end; position += 8) {
      char* first_head = Cache::group(last, 0, position, 1);
#pragma unroll 1
      for (u32 n = ptx::thread() / 8; n < Cache::kHeads * kBlocks; n += kThreads / 8) {
        char* group = first_head + n / kBlocks * Cache::kHeadBytes;
        if constexpr (Cache::kIsFp8) {
          Cache::Vectors::factor_in(group, position % 8) = 0;
        } else {
          ptx::store_relaxed<4>(reinterpret_cast<u32*>(group + 2 * blocked(position % 8, n % kBlocks * 8)), {});
        }
      }
    }
  }

  // The keys (0) or the values (1).
  template <class F, u32 kWhich>
  static MPKC_INLINE void store(const Context& task, Range rows) {
    const Range heads{rows.first * Cache::kHeads, rows.end * Cache::kHeads};
    sweep_each<F, 32, kWhich ? 4 : 2>(task, heads, [](auto& sweep, const Context& c, u32 head) MPKC_INLINE_LAMBDA {
      char* group = Cache::group(c, head, c.position(), kWhich);
      const u32 row = c.position() % 8;
      u16* vector =
          Cache::kIsFp8 ? scratch<Scratch>() + blocked(warp(), 0) : reinterpret_cast<u16*>(group) + blocked(row, 0);
      sweep.finish(c, head, nullptr, [&](u32 i, const auto& values) { store_bf16(vector + blocked(0, i), values); });
      if constexpr (Cache::kIsFp8) Cache::Vectors::template encode<Cache::kHeadSize>(vector, group, row);
    });
  }
};
