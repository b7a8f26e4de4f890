// Multiplies two packed matrices with wgmma, straight from their bytes: 64 rows as operand A, 16 rows as operand B.
#include "formats/bf16.cuh"

constexpr u32 kColumns = 256, kTileBytes = 2 * kTileRows * kColumns;

// K-major and unswizzled: core matrices lie a block apart along K, and a tile apart along the rows.
MPKC_INLINE u64 descriptor(const char* start) {
  return (ptx::shared_address(start) & 0x3ffff) >> 4 | u64(kBlockBytes >> 4) << 16 | u64(kTileBytes >> 4) << 32;
}

MPKC_KERNEL(128) probe(const Probe job) {
  char* shared = ptx::shared_memory();
  for (u32 n = ptx::thread(); n < 10 * kTileBytes / 4; n += 128) reinterpret_cast<u32*>(shared)[n] = job.packed[n];
  ptx::fence_shared_before_copies();
  ptx::sync_block();
  float d[8] = {};
  for (u32 offset = 0; offset < kTileBytes; offset += 2 * kBlockBytes) {
    asm volatile(
        "wgmma.fence.sync.aligned;"
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, 1, 1, 1, 0, 0;"
        "wgmma.commit_group.sync.aligned;"
        "wgmma.wait_group.sync.aligned 0;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
        : "l"(descriptor(shared + offset)), "l"(descriptor(shared + 8 * kTileBytes + offset))
        : "memory");
  }
  for (u32 n = 0; n < 8; ++n) {
    job.product[(warp() * 16 + n / 2 % 2 * 8 + lane() / 4) * 16 + n / 4 * 8 + lane() % 4 * 2 + n % 2] = d[n];
  }
}
