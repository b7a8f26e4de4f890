// Fills a table of zeros, with a word for each token, for each sequence that has penalties or biases. A block takes
// one.
#pragma once
#include "context.cuh"

// From the lowest bit of a token's word: the times that it is in the output, 1 + the number of its bias or 0, and
// whether it is in the prompt.
constexpr u32 kBiasShift = 20, kInOutput = (1u << kBiasShift) - 1, kInPrompt = 1u << 31;

MPKC_INLINE const u32* bias_count(const u32* request, const Sequence& sequence) {
  return request + sequence.end_tokens + sequence.end_token_count;
}

MPKC_INLINE const Bias* biases(const u32* request, const Sequence& sequence) {
  return reinterpret_cast<const Bias*>(bias_count(request, sequence) + 1);
}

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
  for (u32 n = ptx::thread(); n < *bias_count(job.request, sequence); n += kThreads) {
    ptx::set_bits_relaxed(counts + biases(job.request, sequence)[n].token, (n + 1) << kBiasShift);
  }
}
#endif
