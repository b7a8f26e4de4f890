// One layer's KV cache: [page][head][group]. A group is the keys and then the values of 8 positions, in 8x8 blocks, and
// two groups make a chunk. A latent has only keys. mpkc/ir/cache_entry.py and `Cache` in tasks.py have the same sizes,
// and arrays.cuh has the cache that a caller keeps.
#pragma once
#include "functions.cuh"
#include "ring.cuh"
#include "state.cuh"
#include "storage.cuh"
#include "attention/vectors.cuh"

constexpr u32 kChunkTokens = 16;

template <u32 kSize, u32 kLatent, bool kFp8>
struct CacheEntry {
  static constexpr bool kIsLatent = kLatent > 0, kIsFp8 = kFp8, kIsWide = kSize > 256;
  static constexpr u32 kHeadSize = kSize, kValueSize = kIsLatent ? kLatent : kSize, kVectors = kIsLatent ? 1 : 2;
  static constexpr u32 kGrain = kSize <= 128 ? 16 : kIsWide ? 64 : 32;
  static constexpr u32 kPaddedSize = round_up(kSize, kGrain), kPaddedValueSize = round_up(kValueSize, kGrain);

  using Vectors = ChunkVectors<kPaddedSize, kFp8>;
  static constexpr u32 kValuesOffset = (kVectors - 1) * Vectors::kGroupBytes;
  static constexpr u32 kGroupBytes = kVectors * Vectors::kGroupBytes, kChunkBytes = 2 * kGroupBytes;

  // A piece fills a slot of the ring as far as it can without crossing a page, and a slot grows by its scales. If not
  // even a chunk fits, each of its groups takes a slot.
  static constexpr u32 kChunksThatFit = kSlotBytes / (kChunkTokens * kVectors * kPaddedSize * (kFp8 ? 1 : 2));
  static constexpr u32 kPieceChunks = kChunksThatFit >= 4 ? 4 : kChunksThatFit >= 2 ? 2 : 1;
  static constexpr u32 kPieceTokens = kPieceChunks * kChunkTokens;
  static constexpr bool kTakesTwoSlots = kChunksThatFit == 0;
  static_assert(kPageTokens % kPieceTokens == 0);
};

// A piece of a cache in the ring.
template <class Cache>
class Piece {
 public:
  static MPKC_INLINE void produce(RingProducer& ring, const char* from, u32 chunks, Reuse reuse) {
    if constexpr (Cache::kTakesTwoSlots) {
#pragma unroll 1
      for (u32 group = 0; group < 2; ++group) ring.copy(from + group * Cache::kGroupBytes, Cache::kGroupBytes, reuse);
    } else {
      ring.copy<Cache::kPieceChunks * Cache::kChunkBytes>(from, chunks * Cache::kChunkBytes, reuse);
    }
  }

  MPKC_INLINE explicit Piece(RingConsumer& ring)
      : first_(ring.acquire()), second_(Cache::kTakesTwoSlots ? ring.acquire() : first_) {}

  MPKC_INLINE void release(RingConsumer& ring) const {
    ring.release(first_);
    if (Cache::kTakesTwoSlots) ring.release(second_);
  }

  MPKC_INLINE const char* data() const { return first_.data; }
  MPKC_INLINE auto keys(u32 chunk) const { return Cache::Vectors::at(data() + chunk * Cache::kChunkBytes, gap()); }
  MPKC_INLINE auto values(u32 chunk) const {
    return Cache::Vectors::at(data() + chunk * Cache::kChunkBytes, gap(), Cache::kValuesOffset);
  }

 private:
  MPKC_INLINE int gap() const { return Cache::kTakesTwoSlots ? second_.data - first_.data : Cache::kGroupBytes; }

  const Held first_, second_;
};

template <class Part, u32 kHeadCount, class Entry>
struct PagedCache : Entry {
  static constexpr bool kIsCallers = false;
  static constexpr u32 kHeads = kHeadCount;
  static constexpr u64 kHeadBytes = kPageTokens / 8 * Entry::kGroupBytes, kPageBytes = kHeads * kHeadBytes;

  // The positions before the row's span.
  static MPKC_INLINE u32 tokens(const Context& c) { return c.past(); }

  // The group that has a position's key (0) or value (1).
  static MPKC_INLINE char* group(const Context& c, u32 head, u32 position, u32 key_or_value = 0) {
    u32 page[1];
    ptx::load_constant(page, Part::table(c) + position / kPageTokens);
    return Part::layer(c) + page[0] * kPageBytes + head * kHeadBytes +
           (position % kPageTokens / 8 * Entry::kGroupBytes + key_or_value * Entry::kValuesOffset);
  }
};

// For a warp: zeros after the end of one of 8 rows of BF16 in blocks.
template <class Cache>
MPKC_INLINE void clear_padding(u16* rows, u32 row) {
#pragma unroll
  for (u32 i = Cache::kHeadSize; i < Cache::kPaddedSize; i += 32) {
    if (i + lane() < Cache::kPaddedSize) rows[blocked(row, i + lane())] = 0;
  }
}

// Finishes a warp's sweep of a key (0) or a value (1) into one of such rows, and if it `caches`, into the cache too.
// The event that ends the step orders those plain stores before the next step's copies.
template <class Cache, class Sweep>
MPKC_INLINE void stage_vector(Sweep& sweep, const Context& c, u32 head, u32 which, u16* rows, u32 row, bool caches) {
  char* group = nullptr;
  if constexpr (!Cache::kIsCallers) group = Cache::group(c, head, c.position(), which);
  u16* cached = reinterpret_cast<u16*>(group) + blocked(c.position() % 8, 0);
  clear_padding<Cache>(rows, row);
  sweep.finish(c, head, nullptr, [&](u32 i, const auto& values) {
    store_bf16(rows + blocked(row, i), values);
    if (caches && !Cache::kIsFp8) store_bf16(cached + blocked(0, i), values);
  });
  if constexpr (Cache::kIsFp8) {
    Cache::Vectors::template encode<Cache::kHeadSize>(rows + blocked(row, 0), caches ? group : nullptr,
                                                      c.position() % 8);
  }
}

// How attention shares out a cache at run time. `_SplitStage` in tasks.py is the same rule.
template <class S>
struct Splitting {
  static constexpr u32 kQuads = ceil_div(S::Cache::kValueSize, 4);
  static constexpr u32 kRecordSize = 4 * kQuads + 4;

  static MPKC_INLINE u32 splits(const Context& c) {
    const u32 pieces = ceil_div(S::Cache::tokens(c) - S::Window::first_cached(c), S::Cache::kPieceTokens);
    if (S::kSharesSpans && c.is_in_rounds()) {
      return pieces <= 4 ? 1 : smaller(ceil_div(pieces, 2), smaller(units_of_block(c), S::kSplits));
    }
    return pieces <= S::kMaxUnsplitPieces ? 1 : smaller(ceil_div(pieces, S::kSplitPieces), S::kSplits);
  }

  // attend_round.cuh cuts a span into blocks, with a row for each warp, and shares a group's units evenly among those.
  // Its splits too never fall as the position grows.
  static MPKC_INLINE u32 row_blocks(const Context& c) { return ceil_div(1 + c.launch.drafts, kWarps); }
  static MPKC_INLINE u32 units_of_block(const Context& c) {
    return larger(1, Divisor(c.spans() * row_blocks(c)).into(S::kMaxSplits));
  }

  static MPKC_INLINE u32 record(u32 head, u32 split) { return (head * S::kSplits + split) * kRecordSize; }

  // Stores four sums of one head: as outputs if the row has one split, or else in a record.
  static MPKC_INLINE void leave(const Context& c, u32 head, u32 quad, u32 split, u32 splits, float (&weighted)[4],
                                float largest, float weight) {
    if (splits == 1) {
      const float inverse = ptx::divide(1, weight);
#pragma unroll
      for (u32 e = 0; e < 4; ++e) weighted[e] *= inverse;
      store_within<typename S::Output, S::Cache::kValueSize>(c, head * S::Cache::kValueSize, 4 * quad, weighted);
    } else if constexpr (S::kSplits > 1) {
      S::Records::store(c, record(head, split) + 4 * quad, weighted);
      if (quad == 0) S::Records::template store<4>(c, record(head, split) + 4 * kQuads, {largest, weight, 0, 0});
    }
  }
};
