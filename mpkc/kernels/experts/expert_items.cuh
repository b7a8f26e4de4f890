// What the two matmuls of a prefill's rows with their experts share. An item is 16 tiles for one block of pairs, and
// the tasks take the items in turn. They never wait for each other, so no routing can stall them.
//
// A block's rows lie anywhere in the operand, so they stay out of the ring, and the task gathers them itself.
#pragma once
#include "commands.cuh"
#include "format.cuh"
#include "formula.cuh"
#include "experts/expert_blocks.cuh"

template <class S>
struct ExpertItems : Task {
  using Work = ExpertBlocks<S>;
  using Strip = typename S::Encoding;
  static constexpr u32 kItemTiles = 16, kTiles = S::kMatrixUnits * S::kWays, kParts = ceil_div(kTiles, kItemTiles);
  static constexpr u32 kTileStrips = ceil_div(S::kColumns, kStripColumns),
                       kTileBytes = kTileStrips * Strip::kStripBytes;
  static_assert(S::kBlockPairs == 16 * kWarps);

  struct Scratch {
    u16 operands[S::kBlockPairs * kStripColumns];
    u32 blocks[2][1 + S::kBlockPairs];  // items take turns, so that a slow warp can still read the last one's
  };

  // Two slots at a time, each with as many strips of 8 tiles as fit. Past the last tile, a slot gets that tile again.
  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 task, u32) {
    const u32 items = Work::start_producing(ring, c) * kParts;
#pragma unroll 1
    for (u32 item = task; item < items && !ring.stopped(); item += S::kTasks) {
      const char* matrix = S::Matrix::at(c) + u64(Work::expert(c, item / kParts)) * kTiles * kTileBytes;
#pragma unroll 1
      for (u32 slot = 0; slot < 2 * ceil_div(kTileStrips, Strip::kSlotTurns); ++slot) {
        const u32 tile = smaller(item % kParts * kItemTiles + slot % 2 * 8, kTiles - 1),
                  strip = slot / 2 * Strip::kSlotTurns;
        ring.gather<8, Strip::kSlotTurns * Strip::kStripBytes>(
            matrix + u64(tile) * kTileBytes + strip * Strip::kStripBytes, smaller(8, kTiles - tile), kTileBytes,
            Reuse::kReadOnce, smaller(Strip::kSlotTurns, kTileStrips - strip) * Strip::kStripBytes);
      }
    }
  }

 protected:
  // All threads see the same words, even if the blocks are garbage. Their barriers depend on that.
  struct Item {
    const u32* block;
    u32 first_tile;

    MPKC_INLINE u32 pairs() const { return block[0] >> 16; }
    MPKC_INLINE u32 expert() const { return Work::expert_in(block[0]); }
    MPKC_INLINE u32 pair(const Context& c, u32 n) const { return Work::pair_in(c, block[0], block[1 + n], n); }
  };

  template <class Visit>
  static MPKC_INLINE void for_each_item(RingConsumer& ring, const Context& c, u32 task, Visit visit) {
    mark(c, Moment::kInputsReady);
    const u32 items = Work::start_running(ring, c) * kParts, own = smaller(ptx::thread(), S::kBlockPairs);
    const auto fetch = [&](u32 item) { return item < items ? load_word(Work::block(c, item / kParts) + own) : 0; };
    u32 word = fetch(task), turn = 0;
#pragma unroll 1
    for (u32 item = task; item < items; item += S::kTasks) {
      u32* block = scratch<Scratch>().blocks[turn ^= 1];
      if (ptx::thread() == own) block[own] = word;
      sync_task();
      word = fetch(item + S::kTasks);
      visit(Item{block, item % kParts * kItemTiles});
    }
    sync_task();
  }

  // Brings the operands of a block's first 16 << `shift` pairs from L2 into the scratch, as many strips at once as fit.
  // Those are eight pieces, each a strip of 16 pairs, and a thread takes 16 bytes of each.
  class Operands {
   public:
    MPKC_INLINE Operands(const Context& c, const Item& item, u32 shift) : c_(c), shift_(shift) {
#pragma unroll
      for (u32 n = 0; n < kWarps; ++n) pairs_[n] = item.pair(c, own_row(n));
      fetch(0);
    }

    // Where a strip's four panels start. All threads call it for each strip in turn, and have done with the one before.
    MPKC_INLINE const u16* take(u32 strip) {
      u16* strips = scratch<Scratch>().operands;
      const u32 strip_elements = kStripColumns / kPanelColumns * panel_elements();
      const u32 held = strip & ((kWarps >> shift_) - 1);
      if (held == 0) {
        if (strip > 0) sync_task();
#pragma unroll
        for (u32 n = 0; n < kWarps; ++n) {
          *reinterpret_cast<Run*>(strips + (n >> shift_) * strip_elements + place(own_row(n), own_column())) = next_[n];
        }
        if constexpr (S::kUsesWgmma) ptx::fence_shared_before_copies();
        sync_task();
        fetch(strip + (kWarps >> shift_));
      }
      return strips + held * strip_elements;
    }

    MPKC_INLINE u32 place(u32 row, u32 column) const {
      return column / kPanelColumns * panel_elements() + in_panel(row, column % kPanelColumns);
    }

   private:
    struct alignas(16) Run : Words<4> {};

    MPKC_INLINE u32 panel_elements() const { return 16 * kPanelColumns << shift_; }
    MPKC_INLINE u32 own_row(u32 piece) const { return 16 * (piece & ((1 << shift_) - 1)) + ptx::thread() / 4 % 16; }
    static MPKC_INLINE u32 own_column() { return ptx::thread() / 64 * kPanelColumns + ptx::thread() % 4 * 8; }

    // The columns that pad a part to whole strips belong to the next part, or lie past the buffer. They become zeros.
    MPKC_INLINE void fetch(u32 first_strip) {
#pragma unroll
      for (u32 n = 0; n < kWarps; ++n) {
        const u32 column = (first_strip + (n >> shift_)) * kStripColumns + own_column(), pair = pairs_[n];
        next_[n] = {};
        if (pair >= Work::kMostPairs || column >= S::kColumns) continue;
        const u16* from = S::Operand::at(c_.at_row(pair / S::kChoices), pair % S::kOperandParts * S::kColumns + column);
        ptx::load_relaxed(next_[n].word, reinterpret_cast<const u32*>(from));
      }
    }

    const Context& c_;
    const u32 shift_;
    u32 pairs_[kWarps];
    Run next_[kWarps];
  };
};
