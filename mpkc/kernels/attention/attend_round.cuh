// Attention in a round, where the rows of a span all read the same cache. So the ring brings each piece once for up to
// eight rows, and a warp takes its row through all the chunks of a split. It leaves what `Attend` would.
//
// At long contexts, reading the chunks from shared memory takes the most time. Where the heads of two rows fit an
// `mma`, two warps form a team instead: each takes both rows through every other chunk, and then hands the other its
// row's part.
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
  static constexpr u32 kTeam = kHeads <= 4 ? 2 : 1;

  struct Scratch {
    u16 own[2][kChunkTokens * kSize];  // the span's keys, and its values
    // The first warp of a team has its queries here, as 8 rows of BF16. At last each has the sums of its row.
    alignas(16) float of_warp[kWarps][larger(4, kHeads) * kSize];
    float scales[kWarps][4][2];  // of the part that a warp is handed: each head's largest score and its weight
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
  using Softmax = RunningSoftmax<kSize, kSize>;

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
    const bool works = row - member() < rows;
    mark(c, Moment::kStreamReady);
    Words<1> sink = {};
    if constexpr (S::kHasSinks) S::Sinks::fetch(sink, c, item.head + lane() / 4 % kHeads);
    if (row < rows) stage_queries(c, item);
    const u32 seen = S::kSeesSpan ? rows : smaller(rows, item.first_row + kWarps);
    if (item.has_own()) stage_own(span, item, seen);
    sync_task();
    mark(c, Moment::kInputsReady);

    Softmax softmax;
    if (S::kHasSinks && item.split == 0 && member() == 0) softmax.start_from(sink[0]);
#pragma unroll 1
    for (u32 start = item.first_token(); start < item.past; start += item.stride()) {
      const Piece<Cache> piece(ring);
#pragma unroll 1
      for (u32 n = member(); works && n < Cache::kPieceChunks && start + n * kChunkTokens < item.past; n += kTeam) {
        Chunk<kSize, kSize> chunk;
        chunk.load(piece.keys(n), piece.values(n), 0, queries(), item.past - start - n * kChunkTokens);
        softmax.template absorb<S>(chunk, queries(), 0);
      }
      piece.release(ring);
    }
    if (item.has_own() && works && member() == kTeam - 1) {
      Chunk<kSize, kSize> chunk;
      chunk.load(own(0), own(1), 0, queries(), S::kSeesSpan ? rows : smaller(row + 1, rows));
      if (!S::kSeesSpan && kTeam > 1 && lane() / 4 < kHeads) chunk.tokens = row;  // for the scores of the first row
      softmax.template absorb<S>(chunk, queries(), 0);
    }
    publish(c, item, softmax, row < rows);
    sync_task();
  }

  static MPKC_INLINE u32 member() { return warp() % kTeam; }
  static MPKC_INLINE float* memory_of(u32 warp) { return scratch<Scratch>().of_warp[warp]; }
  static MPKC_INLINE u32* queries() { return reinterpret_cast<u32*>(memory_of(warp() - member())); }

  static MPKC_INLINE auto own(u32 which) {
    using Staged = ChunkVectors<kSize, false>;
    return Staged::at(reinterpret_cast<const char*>(scratch<Scratch>().own[which]), Staged::kGroupBytes);
  }

  // These loops stay rolled. With several vectors under way, the longer code cost more than their loads saved.
  static MPKC_INLINE void stage_queries(const Context& c, const Item& item) {
    u16* to = reinterpret_cast<u16*>(queries());
#pragma unroll 1
    for (u32 head = 0; head < kHeads; ++head) {
      const u32 row = member() * kHeads + head;
      clear_padding<Cache>(to, row);
      sweep<typename S::Queries, 32>(c, item.head + head, nullptr,
                                     [&](u32 i, const auto& values) { store_bf16(to + blocked(row, i), values); });
    }
  }

  // A warp takes the rows with its number in each block. Those of the item's own block also go into the cache.
  static MPKC_INLINE void stage_own(const Context& span, const Item& item, u32 seen) {
#pragma unroll 1
    for (u32 first = 0; first + warp() < seen; first += kWarps) {
      const Context c = span.at_row(span.row + first + warp());
      const bool caches = first == item.first_row && item.head % kHeadsPerCacheHead == 0;
      Sweep<typename S::Keys, 32> key;
      Sweep<typename S::Values, 32> value;
      key.start(c, item.cache_head()), value.start(c, item.cache_head());
      stage_vector<Cache>(key, c, item.cache_head(), 0, scratch<Scratch>().own[0] + first * kSize, warp(), caches);
      stage_vector<Cache>(value, c, item.cache_head(), 1, scratch<Scratch>().own[1] + first * kSize, warp(), caches);
    }
  }

  // Stores the sums that this warp has for one member's row, in that member's memory.
  template <class Store>
  static MPKC_INLINE void for_each_sum(u32 of_member, const Softmax& softmax, Store store) {
#pragma unroll
    for (u32 b = 0; b < 2; ++b) {
      const u32 head = lane() % 4 * 2 + b - of_member * kHeads;
      if (head >= kHeads) continue;
      float* column = memory_of(warp() - member() + of_member) + head * kSize + lane() / 4;
#pragma unroll
      for (u32 n = 0; n < kSize / 8; ++n) store(column[8 * n], b, softmax.weighted[n / 2][n % 2 * 2 + b]);
    }
  }

  static MPKC_INLINE void publish(const Context& c, const Item& item, const Softmax& softmax, bool has_row) {
    float largest = softmax.largest, weight = softmax.whole_weight();
    sync_task();  // The sums take the place of the queries.
    if constexpr (kTeam == 1) {
      for_each_sum(0, softmax, [](float& to, u32, float sum) { to = sum; });
    } else {
      auto& scales = scratch<Scratch>().scales;
      for_each_sum(1 - member(), softmax, [](float& to, u32, float sum) { to = sum; });
      if (const u32 head = lane() / 4 - (1 - member()) * kHeads; head < kHeads) {
        scales[warp() ^ 1][head][0] = largest, scales[warp() ^ 1][head][1] = weight;
      }
      sync_task();
      const float* handed = scales[warp()][lane() / 4 % kHeads];
      const float top = fmaxf(largest, handed[0]), mine = ptx::exp2(largest - top), theirs = ptx::exp2(handed[0] - top);
      largest = top, weight = weight * mine + handed[1] * theirs;
      float factors[2][2];
#pragma unroll
      for (u32 b = 0; b < 2; ++b) {
        factors[b][0] = ptx::shuffle(mine, lane() % 4 * 8 + 4 * b);
        factors[b][1] = ptx::shuffle(theirs, lane() % 4 * 8 + 4 * b);
      }
      for_each_sum(member(), softmax,
                   [&](float& to, u32 b, float sum) { to = sum * factors[b][0] + to * factors[b][1]; });
    }
    ptx::sync_warp();
#pragma unroll
    for (u32 head = 0; head < kHeads; ++head) {
      const u32 holder = 4 * (member() * kHeads + head);
      const float scales[2] = {ptx::shuffle(largest, holder), ptx::shuffle(weight, holder)};
      if (!has_row || lane() >= Split::kQuads) continue;
      float weighted[4];
#pragma unroll
      for (u32 e = 0; e < 4; ++e) weighted[e] = memory_of(warp())[head * kSize + 4 * lane() + e];
      Split::leave(c, item.head + head, lane(), item.split, item.splits, weighted, scales[0], scales[1]);
    }
  }
};
