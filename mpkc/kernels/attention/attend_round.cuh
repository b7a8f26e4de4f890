// Attention in a round, where the rows of a span all read the same cache. So the ring brings each piece once for up to
// eight rows, and a warp takes one row through all the chunks of a split. It leaves what `Attend` would.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "attention/softmax.cuh"

template <class S>
struct AttendRound {
  using Cache = typename S::Cache;
  using Split = Splitting<S>;
  static constexpr u32 kSize = Cache::kPaddedSize, kHeads = S::kGroupHeads, kGroups = S::Queries::kVectors / kHeads;
  static constexpr u32 kHeadsPerCacheHead = S::Queries::kVectors / Cache::kHeads;

  struct Scratch {
    u16 own[2][kChunkTokens * kSize];  // the span's keys, and its values
    // A warp's queries as 8 rows of BF16, and at last its sums.
    alignas(16) float of_warp[kWarps][larger(4, kHeads) * kSize];
  };

  static MPKC_INLINE void produce(RingProducer& ring, const Context& task, u32 unit) {
    ring.wait_for_earlier_steps(task);
    for_each_item(task, unit, [&](const Context& c, const Item& item) MPKC_INLINE_LAMBDA {
      if (!ring.is_in_step(c)) return;
#pragma unroll 1
      for (u32 start = item.first_token(); start < item.past && !ring.stopped(); start += item.stride()) {
        const u32 chunks = smaller(Cache::kPieceChunks, ceil_div(item.past - start, kChunkTokens));
        Piece<Cache>::produce(ring, Cache::group(c, item.cache_head(), start), chunks, Reuse::kReadOnce);
      }
    });
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& task, u32 unit) {
    for_each_item(task, unit, [&](const Context& c, const Item& item) MPKC_INLINE_LAMBDA { attend(ring, c, item); });
  }

 private:
  // One split for one block of a span's rows.
  struct Item {
    u32 first_row, split, splits, head, past;

    MPKC_INLINE u32 cache_head() const { return head / kHeadsPerCacheHead; }
    MPKC_INLINE u32 first_token() const { return split * Cache::kPieceTokens; }
    MPKC_INLINE u32 stride() const { return splits * Cache::kPieceTokens; }
    MPKC_INLINE bool has_own() const { return split == splits - 1; }
  };

  // `visit` gets the context of the span's first row.
  template <class Visit>
  static MPKC_INLINE void for_each_item(const Context& task, u32 unit, Visit visit) {
    const u32 blocks = Split::row_blocks(task), each = Split::units_of_block(task);
#pragma unroll 1
    for (u32 n = unit / kGroups; n < task.spans() * blocks * each; n += S::kMaxSplits) {
      const u32 block = Divisor(each).into(n), span = block >> (blocks - 1);
      const Context c = task.at_row(span * (1 + task.launch.drafts));
      const Item item{(block - span * blocks) * kWarps, n - block * each, Split::splits(c), unit % kGroups * kHeads,
                      c.past()};
      if (item.split < item.splits) visit(c, item);
    }
  }

  static MPKC_INLINE void attend(RingConsumer& ring, const Context& span, const Item& item) {
    const u32 rows = 1 + span.launch.drafts, row = item.first_row + warp();
    const Context c = span.at_row(span.row + smaller(row, rows - 1));
    mark(c, Moment::kStreamReady);
    Words<1> sink = {};
    if constexpr (S::kHasSinks) S::Sinks::fetch(sink, c, item.head + smaller(lane() / 4, kHeads - 1));
    if (row < rows) stage_queries(c, item);
    if (item.has_own()) {
      const u32 seen = S::kSeesSpan ? rows : smaller(rows, item.first_row + kWarps);
      if (warp() < seen) stage_own(span, item, seen);
    }
    mark(c, Moment::kInputsReady);

    RunningSoftmax<kSize, kSize> softmax;
    if (S::kHasSinks && item.split == 0) softmax.start_from(sink[0]);
#pragma unroll 1
    for (u32 start = item.first_token(); start < item.past; start += item.stride()) {
      const Piece<Cache> piece(ring);
#pragma unroll 1
      for (u32 n = 0; n < Cache::kPieceChunks && start + n * kChunkTokens < item.past && row < rows; ++n) {
        Chunk<kSize, kSize> chunk;
        chunk.load(piece.keys(n), piece.values(n), 0, queries(), item.past - start - n * kChunkTokens);
        softmax.template absorb<S>(chunk, queries(), 0);
      }
      piece.release(ring);
    }
    if (item.has_own()) {
      sync_task();
      if (row < rows) {
        Chunk<kSize, kSize> chunk;
        chunk.load(own(0), own(1), 0, queries(), S::kSeesSpan ? rows : row + 1);
        softmax.template absorb<S>(chunk, queries(), 0);
      }
    }
    if (row < rows) publish(c, item, softmax);
    sync_task();
  }

  static MPKC_INLINE float* own_memory() { return scratch<Scratch>().of_warp[warp()]; }
  static MPKC_INLINE const u32* queries() { return reinterpret_cast<const u32*>(own_memory()); }

  static MPKC_INLINE auto own(u32 which) {
    using Staged = ChunkVectors<kSize, false>;
    return Staged::at(reinterpret_cast<const char*>(scratch<Scratch>().own[which]), Staged::kGroupBytes);
  }

  // The first head waits for the matmul before. The others' loads then overlap, and mostly arrive at once.
  static MPKC_INLINE void stage_queries(const Context& c, const Item& item) {
    using Head = Sweep<typename S::Queries, 32>;
    constexpr u32 kAtOnce = smaller(Head::kMostAtOnce, larger(1, smaller(kHeads - 1, 4)));
    u16* to = reinterpret_cast<u16*>(own_memory());
#pragma unroll 1
    for (u32 first = 0, end = 1; first < kHeads; first = end, end = smaller(end + kAtOnce, kHeads)) {
      Head heads[kAtOnce] = {};
#pragma unroll
      for (u32 n = 0; n < kAtOnce; ++n) {
        if (first + n < end) heads[n].start(c, item.head + first + n);
      }
#pragma unroll
      for (u32 n = 0; n < kAtOnce; ++n) {
        if (first + n >= end) break;
        clear_padding<Cache>(to, first + n);
        heads[n].finish(c, item.head + first + n, nullptr,
                        [&](u32 i, const auto& values) { store_bf16(to + blocked(first + n, i), values); });
      }
    }
    ptx::sync_warp();
  }

  // A warp takes the rows with its number in each block. Those of the item's own block also go into the cache.
  static MPKC_INLINE void stage_own(const Context& span, const Item& item, u32 seen) {
    Sweep<typename S::Keys, 32> keys[2] = {};
    Sweep<typename S::Values, 32> values[2] = {};
#pragma unroll
    for (u32 block = 0; block < 2; ++block) {
      if (const u32 row = block * kWarps + warp(); row < seen) {
        const Context c = span.at_row(span.row + row);
        keys[block].start(c, item.cache_head()), values[block].start(c, item.cache_head());
      }
    }
#pragma unroll
    for (u32 block = 0; block < 2; ++block) {
      if (const u32 row = block * kWarps + warp(); row < seen) {
        const bool caches = block * kWarps == item.first_row && item.head % kHeadsPerCacheHead == 0;
        const auto finish = [&](auto& sweep, u32 which) MPKC_INLINE_LAMBDA {
          u16* to = scratch<Scratch>().own[which] + block * 8 * kSize;
          stage_vector<Cache>(sweep, span.at_row(span.row + row), item.cache_head(), which, to, warp(), caches);
        };
        finish(keys[block], 0), finish(values[block], 1);
      }
    }
  }

  static MPKC_INLINE void publish(const Context& c, const Item& item, const RunningSoftmax<kSize, kSize>& softmax) {
    const float weights = softmax.whole_weight();
    ptx::sync_warp();  // The sums take the place of the queries.
#pragma unroll
    for (u32 b = 0; b < 2; ++b) {
      if (lane() % 4 * 2 + b >= kHeads) continue;
      float* column = own_memory() + (lane() % 4 * 2 + b) * kSize + lane() / 4;
#pragma unroll
      for (u32 n = 0; n < kSize / 8; ++n) column[8 * n] = softmax.weighted[n / 2][n % 2 * 2 + b];
    }
    ptx::sync_warp();
#pragma unroll
    for (u32 head = 0; head < kHeads; ++head) {
      const float largest = ptx::shuffle(softmax.largest, 4 * head), weight = ptx::shuffle(weights, 4 * head);
      if (lane() >= Split::kQuads) continue;
      float weighted[4];
#pragma unroll
      for (u32 e = 0; e < 4; ++e) weighted[e] = own_memory()[head * kSize + 4 * lane() + e];
      Split::leave(c, item.head + head, lane(), item.split, item.splits, weighted, largest, weight);
    }
  }
};
