// Buffers and weights as types: the generated source binds their places, and tasks load and store through them.
#pragma once
#include "context.cuh"

template <int kCount>
struct Words {
  u32 word[kCount];

  // A single word stands for all the elements of its thread.
  MPKC_INLINE u32 bits(u32 element) const { return word[kCount == 1 ? 0 : element]; }
  MPKC_INLINE float operator[](u32 element) const { return ptx::as_float(bits(element)); }
};

// Versions take turns among a buffer's copies: (version + kShift) & kMask is the copy in use.
template <u32 kOffset, u32 kCopyStride, u32 kShift, u32 kMask, class InLayers = EveryLayer>
struct Place {
  static MPKC_INLINE u32* start(const Context& c) {
    return c.arena() + ((InLayers::before(c.iteration) + kShift) & kMask) * kCopyStride + ptx::unhoisted(kOffset);
  }
};

// An exchanged buffer has a part from each rank. Its writers push to the readers' memory, so that all polls are local.
enum class Routing { kLocal, kBroadcast, kScatter };

// A tagged word is an FP32 number whose two lowest bits are the step's tag. Value and tag arrive in one atomic access,
// so reading one needs no fence. An untagged buffer is ordered by an event instead.
template <class Where, u32 kRowWords, bool kTagged, Routing kRouting = Routing::kLocal, u32 kPartWords = 0>
struct Buffer {
  static constexpr u32 kTagBits = kTagged ? 3 : 0;

  static MPKC_INLINE u32* at(const Context& c, u32 index) {
    // `index` is added in 64 bits, where its constant part can move into the load instruction.
    return Where::start(c) + u64(c.row) * kRowWords + index;
  }

  template <int kCount>
  static MPKC_INLINE void fetch(Words<kCount>& to, const Context& c, u32 index) {
    kRouting == Routing::kLocal ? ptx::load_relaxed(to.word, at(c, index)) : ptx::load_system(to.word, at(c, index));
  }

  template <int kCount>
  static MPKC_INLINE bool arrived(const Words<kCount>& fetched, const Context& c) {
    u32 differences = 0;
#pragma unroll
    for (int n = 0; n < kCount; ++n) differences |= fetched.word[n] ^ c.tag;
    return (differences & kTagBits) == 0;
  }

  template <int kCount>
  static MPKC_INLINE float value(const Words<kCount>& fetched, u32 element) {
    return ptx::as_float(fetched.bits(element) & ~kTagBits);
  }

  template <int kCount>
  static MPKC_INLINE void store(const Context& c, u32 index, const float (&values)[kCount]) {
    u32 words[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) words[n] = (ptx::as_bits(values[n]) & ~kTagBits) | (c.tag & kTagBits);
    store_words(c, index, words);
  }

  template <int kCount>
  static MPKC_INLINE void store_words(const Context& c, u32 index, const u32 (&words)[kCount]) {
    if constexpr (kRouting == Routing::kLocal) {
      ptx::store_relaxed(at(c, index), words);
    } else if constexpr (kRouting == Routing::kScatter) {
      send(c, index / kPartWords, index % kPartWords, words);
    } else {
#pragma unroll
      for (u32 rank = 0; rank < kRanks; ++rank) send(c, rank, index, words);
    }
  }

 private:
  template <int kCount>
  static MPKC_INLINE void send(const Context& c, u32 rank, u32 index, const u32 (&words)[kCount]) {
    ptx::store_system(c.peer(rank).arena + (at(c, c.rank() * kPartWords + index) - c.launch.own.arena), words);
  }
};

// A buffer of all the step's rows, as a stage that runs on the output rows reads it.
template <class AllRows>
struct AtOutputRows : AllRows {
  template <int kCount>
  static MPKC_INLINE void fetch(Words<kCount>& to, const Context& c, u32 index) {
    AllRows::fetch(to, c.at_row(c.step_row()), index);
  }
};

template <u64 kOffset, u64 kCopyStride, class InLayers>
struct Weight {
  static MPKC_INLINE const char* at(const Context& c) { return at(c, c.launch.own); }

  static MPKC_INLINE const char* at(const Context& c, const Peer& holder) {
    return holder.weights + kOffset + InLayers::before(c.iteration) * kCopyStride;
  }

  template <int kCount>
  static MPKC_INLINE void fetch(Words<kCount>& to, const Context& c, u32 index) {
    ptx::load_constant(to.word, reinterpret_cast<const u32*>(at(c)) + index);
  }

  // Weights never change during a launch, so those of another rank can be read without any hand-off.
  template <class Strip, u32 kRowsPerRank, u32 kPaddedColumns, int kCount>
  static MPKC_INLINE void fetch_row(Words<kCount>& to, const Context& c, u32 row, u32 column) {
    if (Drafter::kExists) row = smaller(row, kRanks * kRowsPerRank - 1);  // A drafter may have fewer tokens.
    const u32 rank = row / kRowsPerRank;
    if (kRanks > 1) row %= kRowsPerRank;
    const Peer& holder = c.peer(rank);
    const char* tile = at(c, holder) + u64(row / kTileRows) * (kPaddedColumns / kStripColumns * Strip::kStripBytes);
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      to.word[n] = Strip::element(holder.weights, tile, row % kTileRows, column + n) << 16;
  }
};

template <int kCount>
MPKC_INLINE void store_bf16(u16* to, const float (&values)[kCount]) {
  if constexpr (kCount == 4) {
    *reinterpret_cast<u64*>(to) = ptx::to_bf16x2(values[0], values[1]) | u64(ptx::to_bf16x2(values[2], values[3]))
                                                                             << 32;
  } else if constexpr (kCount == 2) {
    *reinterpret_cast<u32*>(to) = ptx::to_bf16x2(values[0], values[1]);
  } else {
    *to = u16(ptx::to_bf16x2(values[0], 0));
  }
}

// Stores from element `i` of a vector that has kSize elements and starts at `start`, as far as the vector goes.
template <class Output, u32 kSize, int kCount>
MPKC_INLINE void store_within(const Context& c, u32 start, u32 i, const float (&values)[kCount]) {
  if constexpr (kSize % kCount == 0) {
    if (i < kSize) Output::store(c, start + i, values);
  } else {
#pragma unroll
    for (u32 n = 0; n < kCount; ++n) {
      if (i + n < kSize) Output::template store<1>(c, start + i + n, {values[n]});
    }
  }
}
