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
  static MPKC_INLINE u32 expert(const Context& c, u32 number) {
    return smaller(load_word(block(c, number)) & 0xffff, S::kExperts - 1);
  }

  // kMostPairs if there is none.
  static MPKC_INLINE u32 pair(const Context& c, u32 number, u32 n) {
    const u32 header = load_word(block(c, number)), pair = load_word(block(c, number) + 1 + n);
    return n < header >> 16 && pair < c.rows() * S::kChoices ? pair : kMostPairs;
  }

  // For a matmul: calls `produce(expert, part)` for the task's items. Each block has `kParts` of them.
  template <u32 kParts, class Feed>
  static MPKC_INLINE void produce_items(RingProducer& ring, const Context& c, u32 task, Feed produce) {
    if (ring.stopped()) return;
    const u32 items = blocks(c) * kParts;
    // Even a task without items takes this slot. So it cannot end, and let the blocks be overwritten, before this
    // point.
    ring.copy(S::Matrix::at(c), 16);
#pragma unroll 1
    for (u32 item = task; item < items && !ring.stopped(); item += S::kTasks)
      produce(expert(c, item / kParts), item % kParts);
  }

  // Calls `run(block, part)` for the same items. The tasks never wait for each other, so no routing can stall them.
  template <u32 kParts, class Run>
  static MPKC_INLINE void run_items(RingConsumer& ring, const Context& c, u32 task, Run run) {
    // Items have barriers, so the threads must agree on their number even if the blocks change under them.
    const u32 items = first_threads_word(blocks(c)) * kParts;
    ring.release(ring.acquire());
#pragma unroll 1
    for (u32 item = task; item < items; item += S::kTasks) run(item / kParts, item % kParts);
  }

  // The place of one of a choice's outputs among those of the stage.
  static MPKC_INLINE u32 output_of(u32 choice, u32 output) {
    return (output / S::kSectionOutputs * S::kChoices + choice) * S::kSectionOutputs + output % S::kSectionOutputs;
  }
};

// The operands of 16 pairs of a block, from its pair `first` on, as operand A of mmas. A place without a pair reads
// pair 0, and its results are dropped.
template <class S>
class PairOperands {
 public:
  MPKC_INLINE PairOperands(const Context& c, u32 block, u32 first) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const u32 pair = ExpertBlocks<S>::pair(c, block, first + 8 * half + lane() / 4) % ExpertBlocks<S>::kMostPairs;
      const u32 column = pair % S::kOperandParts * S::kPartColumns;
      in_panel_[half] = column % Operand::kPanelColumns;
      const u16* panel = Operand::at(c.at_row(pair / S::kChoices), column - in_panel_[half]);
      panels_[half] = reinterpret_cast<const u32*>(panel) + lane() % 4;
    }
  }

  // The columns that pad a part to whole strips belong to the next part, or lie past the buffer. They are not read.
  MPKC_INLINE void fetch(u32 (&fragments)[8][4], u32 strip) const {
    constexpr u32 kStripWords = Operand::offset_of(kStripColumns) / 2, kRest = S::kPartColumns % kStripColumns;
#pragma unroll
    for (u32 n = 0; n < 32; ++n) {
      const u32 column = n / 2 * 8, word = strip * kStripWords + Operand::offset_of(in_panel_[n % 2] + column) / 2;
      const bool exists = kRest == 0 || column < kRest || strip < S::kPartColumns / kStripColumns;
      fragments[n / 4][n % 4] = exists ? load_word(panels_[n % 2] + word) : 0;
    }
  }

 private:
  using Operand = typename S::Operand;

  const u32* panels_[2];  // where the pair's part starts
  u32 in_panel_[2];       // a constant 0 if the parts are whole panels
};
