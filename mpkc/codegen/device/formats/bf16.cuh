// BF16. A strip is 16 blocks of 8x8, each row by row: one `ldmatrix` operand, and one `wgmma` core matrix.
#pragma once
#include "format.cuh"

struct Bf16 {
  static constexpr bool kHasCodes = false;
  static constexpr u32 kStripBytes = ::kStripBytes, kSlotTurns = 1;

  Blocks blocks;

  MPKC_INLINE void load(const char* slot, u32 number) {
    const char* row = slot + number * kStripBytes + lane() * 16;
#pragma unroll
    for (u32 n = 0; n < 4; ++n) ptx::load_matrices(blocks.of[n], row + n * 4 * kBlockBytes);
  }

  MPKC_INLINE const Blocks& decode() const { return blocks; }

  // One weight of a tile in global memory.
  static MPKC_INLINE u32 element(const char*, const char* tile, u32 row, u32 column) {
    return reinterpret_cast<const u16*>(tile)[blocked(row, column)];
  }
};
