// Counts the known tokens of each sequence that has penalties, in a table of zeros. A block takes one sequence.
#pragma once
#include "context.cuh"

// In a token's count, above the number of times that it is in the output.
constexpr u32 kInPrompt = 1u << 31;

#if !defined(MPKC_PART) || MPKC_PART == 0
MPKC_KERNEL(kThreads) mpkc_count(const CountJob job) {
  const Sequence& sequence = reinterpret_cast<const Sequence*>(job.request)[ptx::block()];
  if (!sequence.counts) return;
  u32* counts = job.request + sequence.counts;
  const u32* tokens = job.request + (sequence.tokens - sequence.start);
  const u32 prompt_length = tokens[-1];
  for (u32 n = ptx::thread(); n < sequence.known; n += kThreads) {
    n < prompt_length ? ptx::set_bits_relaxed(counts + tokens[n], kInPrompt) : ptx::add_relaxed(counts + tokens[n], 1);
  }
}
#endif
