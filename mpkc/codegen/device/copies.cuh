// The two ways to copy into shared memory. With bulk copies, one thread of the producer warp issues them. Without them,
// two warps do: each thread walks the whole list, and copies its own 16 bytes of every KiB. The threads need not keep
// in step, because no slot fills, and so none is freed, before the slowest has arrived at it.
#pragma once
#include "context.cuh"

constexpr u32 kProducerThreads = kBulkCopies ? 1 : 64;

// Whether this thread of a producer warp takes part.
MPKC_INLINE bool is_producer() {
  if constexpr (kBulkCopies) return ptx::elect();
  return true;
}

enum class Reuse { kReadOnce, kReadAgain };

template <u32 kMostBytes>
MPKC_INLINE void start_copy(char* to, const char* from, u32 bytes, u64* barrier, Reuse reuse) {
  if constexpr (kBulkCopies) {
    ptx::start_bulk_copy(to, from, bytes, barrier, reuse == Reuse::kReadAgain);
  } else {
    const u32 own = ptx::thread() % kProducerThreads * 16;
#pragma unroll
    for (u32 at = 0; at < kMostBytes; at += kProducerThreads * 16) {
      if (own + at < bytes) ptx::start_16_byte_copy(to + own + at, from + own + at, reuse == Reuse::kReadAgain);
    }
  }
}

// Makes what this thread has acquired visible to its later copies. Only bulk copies go through a proxy of their own.
MPKC_INLINE void order_before_copies() {
  if constexpr (kBulkCopies) ptx::fence_global_before_copies();
}

// One round of a wait. The instruction that sleeps came with bulk copies.
MPKC_INLINE bool await_barrier(u64* barrier, u32 parity) {
  if constexpr (kBulkCopies) return ptx::barrier_passed(barrier, parity);
  return ptx::barrier_passed_already(barrier, parity);
}
