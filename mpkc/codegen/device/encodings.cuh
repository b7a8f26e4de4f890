// How a matmul reads weights of any format from the ring. format.cuh says what a strip type offers.
#pragma once
#include "format.cuh"
#include "ring.cuh"

// Takes this warp's strips out of the ring. `turn` counts them from the start of a slot, and is a constant.
template <class Strip>
class StripReader {
 public:
  MPKC_INLINE void take(Strip& strip, RingConsumer& ring, u32 turn, bool is_last) {
    if (turn % Strip::kSlotTurns == 0) slot_ = ring.acquire();
    strip.load(slot_.data, turn % Strip::kSlotTurns * kWarps + warp());
    if ((turn + 1) % Strip::kSlotTurns == 0 || is_last) ring.release(slot_);
  }

 private:
  Held slot_;
};
