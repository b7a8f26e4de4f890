// The matmul of a prefill's rows with their experts. An item is 16 tiles for one block of pairs, and the tasks take the
// items in turn. They never wait for each other, so no routing can stall them.
//
// A block's rows lie anywhere in the operand, so they stay out of the ring, and the task gathers them itself. Each warp
// has 16 of them. If a block has few rows, the warps that have the same ones share the tiles. None has sums to combine.
#pragma once
#include "commands.cuh"
#include "format.cuh"
#include "formula.cuh"
#include "experts/expert_blocks.cuh"

// Brings a block's operands from L2 into shared memory, eight pieces at a time. A piece is one strip of 16 pairs, and a
// thread takes 16 bytes of each. The pieces count through the block's `row_warps` sets of pairs, and then the strips.
template <class S>
class PairOperands {
 public:
  struct Scratch {
    u16 pieces[kWarps][16 * kStripColumns];  // each in panels
    u32 pairs;
  };

  MPKC_INLINE PairOperands(const Context& c, u32 block, u32 row_warps) : c_(c), shift_(ptx::count_bits(row_warps - 1)) {
#pragma unroll
    for (u32 n = 0; n < kWarps; ++n) pairs_[n] = Work::pair(c, block, 16 * (n & (row_warps - 1)) + own_row());
    fetch(0);
  }

  // Operand A of a strip's mmas, for this warp's pairs. All threads call it for each strip in turn.
  MPKC_INLINE void take(u32 (&fragments)[8][4], u32 strip) {
    auto& pieces = scratch<Scratch>().pieces;
    const u32 first = (strip << shift_) % kWarps;
    if (first == 0) {
      sync_task();
#pragma unroll
      for (u32 n = 0; n < kWarps; ++n) *reinterpret_cast<Run*>(pieces[n] + place(own_row(), own_column())) = next_[n];
      sync_task();
      fetch(strip + (kWarps >> shift_));
    }
    const u16* piece = pieces[first + (warp() & ((1 << shift_) - 1))];
#pragma unroll
    for (u32 n = 0; n < 8; ++n) ptx::load_matrices(fragments[n], piece + place(lane() % 16, 16 * n + lane() / 16 * 8));
  }

 private:
  using Work = ExpertBlocks<S>;
  struct alignas(16) Run : Words<4> {};

  static MPKC_INLINE u32 own_row() { return ptx::thread() / 4 % 16; }
  static MPKC_INLINE u32 own_column() { return ptx::thread() / 64 * kPanelColumns + ptx::thread() % 4 * 8; }
  static MPKC_INLINE u32 place(u32 row, u32 column) {
    return column / kPanelColumns * (16 * kPanelColumns) + in_panel(row, column % kPanelColumns);
  }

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

template <class S>
struct GroupedPrefillMatmul : Task {
  using Work = ExpertBlocks<S>;
  using Strip = typename S::Encoding;
  using Scratch = typename PairOperands<S>::Scratch;
  static constexpr u32 kItemTiles = 16, kTiles = S::kMatrixUnits * S::kWays, kParts = ceil_div(kTiles, kItemTiles);
  static constexpr u32 kTileStrips = ceil_div(S::kColumns, kStripColumns);
  static_assert(S::kBlockPairs == 16 * kWarps);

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

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 task, u32) {
    mark(c, Moment::kInputsReady);
    const u32 items = Work::start_running(ring, c) * kParts;
#pragma unroll 1
    for (u32 item = task; item < items; item += S::kTasks) {
      // The barriers depend on it, so all threads must have the same even if the blocks are garbage.
      const u32 block = item / kParts;
      if (ptx::thread() == 0) scratch<Scratch>().pairs = Work::pairs(c, block);
      sync_task();
      const u32 pairs = scratch<Scratch>().pairs;
      const u32 row_warps = pairs <= 16 ? 1 : pairs <= 32 ? 2 : pairs <= 64 ? 4 : 8;
      const u32 first = 16 * (warp() & (row_warps - 1));
      const u32 own_tiles = first < pairs ? ((1 << 2 * row_warps) - 1) << 2 * (warp() & -row_warps) : 0;
      const Context own = c.of_expert(Work::expert(c, block));
      const u32 own_pairs[2] = {Work::pair(c, block, first + lane() / 4), Work::pair(c, block, first + 8 + lane() / 4)};
      float sums[kItemTiles][4] = {};
      multiply(ring, PairOperands<S>(c, block, row_warps), own_tiles, sums);
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        if (const u32 pair = own_pairs[half]; pair < Work::kMostPairs) {
          finish(own.at_row(pair / S::kChoices), pair % S::kChoices, item % kParts, own_tiles, half, sums);
        }
      }
      ptx::sync_warp();
    }
    sync_task();
  }

 private:
  static constexpr u32 kTileBytes = kTileStrips * Strip::kStripBytes;

  // `own_tiles` has a bit for each tile, and neighbours share theirs.
  static MPKC_INLINE void multiply(RingConsumer& ring, PairOperands<S> operands, u32 own_tiles,
                                   float (&sums)[kItemTiles][4]) {
    Held slots[2];
#pragma unroll 1
    for (u32 strip = 0; strip < kTileStrips; ++strip) {
      u32 fragments[8][4];
      operands.take(fragments, strip);
#pragma unroll
      for (u32 first = 0; first < kItemTiles; first += 8) {
        const u32 turn = strip % Strip::kSlotTurns;
        Held& slot = slots[first / 8];
        if (turn == 0) slot = ring.acquire();
#pragma unroll
        for (u32 tile = 0; tile < 8; ++tile) {
          if (!(own_tiles >> (first + tile / 2 * 2) & 1)) continue;
          Strip weights;
          weights.load(slot.data, tile * Strip::kSlotTurns + turn);
          const Blocks blocks = weights.decode();
#pragma unroll
          for (u32 n = 0; n < 8; ++n)
            ptx::mma(sums[first + tile], fragments[n], blocks.of[n / 2][n % 2 * 2], blocks.of[n / 2][n % 2 * 2 + 1]);
        }
        if (turn + 1 == Strip::kSlotTurns || strip + 1 == kTileStrips) ring.release(slot);
      }
    }
  }

  // Sum 2 half + e of a tile is its output lane % 4 * 2 + e, for the warp's pair 8 half + lane / 4.
  static MPKC_INLINE void finish(const Context& row, u32 choice, u32 part, u32 own_tiles, u32 half,
                                 const float (&sums)[kItemTiles][4]) {
#pragma unroll
    for (u32 tile = 0; tile < kItemTiles; tile += S::kWays) {
      if (part * kItemTiles + tile >= kTiles || !(own_tiles >> tile & 1)) continue;
      const u32 g = Work::output_of(choice, (part * kItemTiles + tile) / S::kWays * kTileRows + lane() % 4 * 2);
      float values[2];
#pragma unroll
      for (u32 e = 0; e < 2; ++e) {
        Element<typename S::Epilogue> epilogue;
        epilogue.start(row, g + e);
        const float accumulators[2] = {sums[tile][2 * half + e], sums[tile + S::kWays - 1][2 * half + e]};
        values[e] = epilogue.finish(row, g + e, nullptr, accumulators);
      }
      S::Output::store(row, g, values);
    }
  }
};
