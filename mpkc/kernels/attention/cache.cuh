// One layer's KV cache: [page][head][chunk]. A chunk is 16 keys and then 16 values, each as
// two groups of 8 positions in 8x8 blocks. `Cache` in mpkc/kernels/attention/tasks.py has the same sizes, and
// arrays.cuh has the cache that a caller keeps.
#pragma once
#include "state.cuh"
#include "storage.cuh"

constexpr u32 kChunkTokens = 16;

template <u32 kHeadCount, u32 kSize>
struct CacheShape {
  static constexpr u32 kHeads = kHeadCount, kHeadSize = kSize;
  static constexpr u32 kPaddedSize = round_up(kSize, kSize <= 128 ? 16 : 32);
  static constexpr u32 kTokenBytes = 4 * kPaddedSize, kChunkBytes = kChunkTokens * kTokenBytes;
  // A piece fills a slot of the ring as far as it can without crossing a page.
  static constexpr u32 kPieceChunks = 4 * kChunkBytes <= kSlotBytes ? 4 : 2 * kChunkBytes <= kSlotBytes ? 2 : 1;
  static constexpr u32 kPieceTokens = kPieceChunks * kChunkTokens;
  static_assert(kPageTokens % kPieceTokens == 0);

  // The row that this lane names to `ldmatrix`, from the start of the keys or the values, for their first 16 columns.
  static MPKC_INLINE u32 lane_offset() {
    return lane() / 16 * (kChunkBytes / 4) + lane() / 8 % 2 * kBlockBytes + lane() % 8 * 16;
  }
};

template <class Part, u32 kHeadCount, u32 kSize>
struct PagedCache : CacheShape<kHeadCount, kSize> {
  using Shape = CacheShape<kHeadCount, kSize>;
  using Shape::kHeads, Shape::kPaddedSize, Shape::kTokenBytes, Shape::kChunkBytes;
  static constexpr bool kIsCallers = false;
  static constexpr u64 kHeadBytes = kPageTokens * kTokenBytes, kPageBytes = kHeads * kHeadBytes;

  // The positions before the row's span.
  static MPKC_INLINE u32 tokens(const Context& c) { return c.past(); }

  static MPKC_INLINE char* chunk(const Context& c, u32 head, u32 position) {
    u32 page[1];
    ptx::load_constant(page, Part::table(c) + position / kPageTokens);
    return Part::layer(c) + page[0] * kPageBytes + head * kHeadBytes +
           position % kPageTokens / kChunkTokens * kChunkBytes;
  }

  // Where the row's own key (0) or value (1) goes: element i is at `blocked(0, i)` from here.
  static MPKC_INLINE u16* own(const Context& c, u32 head, u32 key_or_value) {
    return vector(c, head, key_or_value, c.position());
  }

  static MPKC_INLINE u16* vector(const Context& c, u32 head, u32 key_or_value, u32 position) {
    const u32 group = key_or_value * 2 + position / 8 % 2;
    return reinterpret_cast<u16*>(chunk(c, head, position)) + group * 8 * kPaddedSize + blocked(position % 8, 0);
  }
};

// How attention shares out a cache at run time. `_SplitStage` in tasks.py is the same rule.
template <class S>
struct Splitting {
  static constexpr u32 kQuads = ceil_div(S::Cache::kHeadSize, 4);
  static constexpr u32 kRecordSize = 4 * kQuads + 4;

  static MPKC_INLINE u32 splits(const Context& c) {
    const u32 pieces = ceil_div(S::Cache::tokens(c) - S::Window::first_cached(c), S::Cache::kPieceTokens);
    return pieces <= S::kMaxUnsplitPieces ? 1 : smaller(pieces, S::kSplits);
  }

  static MPKC_INLINE u32 record(u32 head, u32 split) { return (head * S::kSplits + split) * kRecordSize; }
};
