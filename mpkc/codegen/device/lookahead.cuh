// While a producer warp waits to learn its expert, nothing streams. So it brings the weights of its SM's later tasks
// into L2, where they outlast the experts' weights, which are marked as first to leave.
#pragma once
#include "events.cuh"
#include "ring.cuh"

struct Bytes {
  const char* from = nullptr;
  u32 count = 0;
};

// Walks on through a list, from its command `next` to the end of the step.
template <class Program>
class Lookahead {
 public:
  MPKC_INLINE Lookahead(const Context& c, const Command* list, u32 segment_start, u32 next)
      : c_(c), list_(list), segment_start_(segment_start), next_(next) {}

  // Call it once for each poll. Polls slow down as the memory system fills, and that paces the prefetches.
  MPKC_INLINE void prefetch(const RingProducer& ring) {
    if constexpr (Program::kPrefetchBytes > 0) {
      // The hand-off that is awaited comes after the tasks whose copies are still under way.
      if (left_ == 0 || !ring.last_copy_has_landed()) return;
#pragma unroll 1
      for (u32 n = 0; n < kCommandsAtOnce && weights_.count == 0 && next_ < Program::kListLength; ++n) advance();
      const u32 bytes = smaller(Program::kPrefetchBytes, smaller(left_, weights_.count));
      if (bytes > 0) ptx::prefetch_to_l2(weights_.from, bytes);
      weights_.from += bytes, weights_.count -= bytes, left_ -= bytes;
    }
  }

 private:
  // Over all the SMs of an H100, this is a third of its L2.
  static constexpr u32 kMostBytes = 8 * kSlotBytes;
  // A longer walk would delay the next poll.
  static constexpr u32 kCommandsAtOnce = 6;

  MPKC_INLINE void advance() {
    const Command command = list_[next_++];
    if (command.opcode == kRun && Program::runs(command.stage(), c_.iteration)) {
      Program::with_stage(command.a, [&]<class Kind, class S>(Kind, S) MPKC_INLINE_LAMBDA {
        weights_ = Kind::known_weights(c_, command.b, command.c);
      });
    }
    if (command.opcode != kEndSegment) return;
    if (++c_.iteration < command.b) {
      next_ = segment_start_;
    } else {
      c_.iteration = 0, segment_start_ = next_;
    }
  }

  Context c_;
  const Command* const list_;
  u32 segment_start_, next_, left_ = kMostBytes;
  Bytes weights_;
};
