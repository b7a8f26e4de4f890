// The work of many rows' experts. A pair is a row and one of its choices, as `row * choices + choice`, and a block is
// up to kBlockPairs pairs with one expert. The words are the number of blocks, and then each block's header and pairs.
// A header has the expert in its low 16 bits, and the number of pairs above them.
#pragma once
#include "ring.cuh"
#include "storage.cuh"

template <class S>
struct ExpertBlocks {
  static constexpr u32 kMostPairs = S::kRows * S::kChoices;
  static constexpr u32 kMostBlocks = kMostPairs / S::kBlockPairs + S::kExperts;

  static MPKC_INLINE u32* count(const Context& c) { return S::Blocks::at(c, 0); }
  static MPKC_INLINE u32* block(const Context& c, u32 number) { return count(c) + 1 + number * (1 + S::kBlockPairs); }

  // After a wait has given up the words may be anything, so none is trusted to be in range.
  static MPKC_INLINE u32 blocks(const Context& c) { return smaller(load_word(count(c)), kMostBlocks); }
  static MPKC_INLINE u32 expert_in(u32 header) { return smaller(header & 0xffff, S::kExperts - 1); }
  static MPKC_INLINE u32 expert(const Context& c, u32 number) { return expert_in(load_word(block(c, number))); }
  static MPKC_INLINE u32 pairs(const Context& c, u32 number) { return load_word(block(c, number)) >> 16; }

  // A block's pair `n`, given its word, or kMostPairs if there is none.
  static MPKC_INLINE u32 pair_in(const Context& c, u32 header, u32 word, u32 n) {
    return n < header >> 16 && word < c.rows() * S::kChoices ? word : kMostPairs;
  }

  static MPKC_INLINE u32 pair(const Context& c, u32 number, u32 n) {
    const u32 header = load_word(block(c, number));
    return pair_in(c, header, load_word(block(c, number) + 1 + n), n);
  }

  // A matmul's producer warp and its task each start with one of these, which give the number of blocks. Even a task
  // without work takes their slot. So it cannot end, and let the blocks be overwritten, before both have read that.
  static MPKC_INLINE u32 start_producing(RingProducer& ring, const Context& c) {
    if (ring.stopped()) return 0;
    const u32 number = blocks(c);
    ring.copy(S::Matrix::at(c), 16);
    return number;
  }

  // Items have barriers, so the threads must agree on the number even if the blocks change under them.
  static MPKC_INLINE u32 start_running(RingConsumer& ring, const Context& c) {
    const u32 number = first_threads_word(blocks(c));
    ring.release(ring.acquire());
    return number;
  }

  // The place of one of a choice's outputs among those of the stage.
  static MPKC_INLINE u32 output_of(u32 choice, u32 output) {
    return (output / S::kSectionOutputs * S::kChoices + choice) * S::kSectionOutputs + output % S::kSectionOutputs;
  }
};
