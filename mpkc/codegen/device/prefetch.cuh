// Keeps memory busy while the ring is full. Many rows pause for longer than the ring lasts, and can then take weights
// from L2 faster than memory gives them. So one thread walks the list ahead of the producer warp, and has L2 fetch the
// weights that come next. It keeps to an SM's share of the bandwidth, or its requests would queue before the hand-offs.
//
// A prefetch is only a hint, and nothing waits for this thread.
#pragma once
#include "copies.cuh"

// It takes the place of the `RingProducer` in a task's `produce`.
template <u32 kMostAheadBytes, u32 kBytesPerMicrosecond>
class Prefetcher {
 public:
  MPKC_INLINE bool stopped() const { return stopped_; }

  template <u32 kMostPieces, u32 kPieceBytes>
  MPKC_INLINE void gather(const char* from, u32 pieces, u32 stride, Reuse, u32 bytes = kPieceBytes) {
    if (is_still_ahead()) {
#pragma unroll 1
      for (u32 n = 0; n < pieces; ++n) ptx::prefetch_into_l2(from + u64(n) * stride, bytes);
      due_ += pieces * bytes * 1000 / kBytesPerMicrosecond;
    }
    walked_ += pieces * bytes;
  }

 private:
  static constexpr u32 kNapNs = 100;
  static constexpr int kMostLateNs = 300;  // that it makes up for

  // Waits for the next request's turn. Both counts wrap.
  MPKC_INLINE bool is_still_ahead() {
    for (;; ptx::sleep(kNapNs)) {
      const int ahead = walked_ - ptx::load_shared_relaxed(&control().prefetched_bytes_copied);
      if (ahead < 0) return false;
      if ((stopped_ = ptx::load_shared_relaxed(&control().progress) & Control::kStopped)) return false;
      const u32 now = ptx::nanoseconds();
      // No request is due further ahead than a slot takes, unless the clock has wrapped.
      if (const int late = now - due_; late > kMostLateNs || late < -100000) due_ = now - kMostLateNs;
      if (ahead < int(kMostAheadBytes) && int(now - due_) >= 0) return true;
    }
  }

  u32 walked_ = 0, due_ = 0;
  bool stopped_ = false;
};
