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
};

// Packs every weight that is not quantized: a matrix as BF16 tiles, and a vector as FP32. A block takes one row.
MPKC_KERNEL(kThreads) mpkc_pack(const PackJob job) {
  const u32 row = job.first_row + ptx::block();
  for (u32 column = ptx::thread(); column < job.columns; column += kThreads) {
    const float value = read_source(job, ptx::block() * job.columns + column);
    if (job.tile_stride == 0) {
      reinterpret_cast<float*>(job.target)[row * job.columns + column] = value;
    } else {
      u16* tile = reinterpret_cast<u16*>(job.target + row / kTileRows * job.tile_stride);
      tile[blocked(row % kTileRows, column)] = u16(ptx::to_bf16x2(value, 0));
    }
  }
}
