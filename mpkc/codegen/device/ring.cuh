// The ring of shared-memory slots through which weights and the KV cache stream. A producer warp fills it, running
// ahead of the tasks across task, layer and step boundaries. Both sides walk the same list, so they agree on every
// slot.
//
// A prefill has a second ring for the operands of its matmuls, which cannot be fetched ahead and would hold up the
// weights behind them. It lies in the scratch, so its producer warp starts only when the task has. The two SMs
// of a cluster run the same operands through theirs. Each producer copies half of a slot into both, once the warps of
// both have freed it.
#pragma once
#include "copies.cuh"
#include "watchdog.cuh"

struct RingShape {
  u32 offset, slots, slot_stride;
  u64 copies_in_flight;  // hex digit n is the limit while n slots are taken; 0 for no limits at all
  u32 first_barrier = 0;
  u32 sms = 1;  // that share its copies

  MPKC_INLINE u32 member() const { return ptx::block() % sms; }
};

struct RingCursor {
  u32 slot = 0, phase = 0;  // `phase` is the parity of the barrier phase that belongs to this use of the slot

  MPKC_INLINE void advance(const RingShape& shape) {
    if (++slot == shape.slots) slot = 0, phase ^= 1;
  }

  MPKC_INLINE char* data(const RingShape& shape) const {
    return ptx::shared_memory() + shape.offset + slot * shape.slot_stride;
  }

  MPKC_INLINE u32 barrier(const RingShape& shape) const { return shape.first_barrier + slot; }
};

struct Held {
  const char* data = nullptr;
  u32 barrier = 0;
};

// Every warp takes every slot, in order.
class SlotReader {
 public:
  MPKC_INLINE explicit SlotReader(RingShape shape) : shape_(shape) {}

  MPKC_INLINE void wait_for_next() const {
    while (!await_barrier(control().full + next_.barrier(shape_), next_.phase) && !abandoned(kRingToo)) {
    }
  }

  MPKC_INLINE Held acquire() {
    wait_for_next();
    ptx::sync_warp();
    const Held held{next_.data(shape_), next_.barrier(shape_)};
    next_.advance(shape_);
    return held;
  }

  MPKC_INLINE void release(Held held) {
    ptx::sync_warp();
    if (shape_.sms == 1) {
      if (lane() == 0) ptx::barrier_arrive(control().empty + held.barrier);
    } else if constexpr (kHasClusters) {
      // A warp that has given up frees slots that have not landed, and the other SM's producer would not know.
      if (!abandoned(kRingToo) && lane() < 2) ptx::barrier_arrive_in(lane(), control().empty + held.barrier);
    }
  }

  // Its place in the ring, as one word.
  MPKC_INLINE u32 place() const { return next_.slot << 1 | next_.phase; }
  MPKC_INLINE void go_to(u32 place) { next_ = {place >> 1, place & 1}; }

  // For the operand ring. A barrier has ended the last use of the scratch, and the task's waits. The release passes
  // both on to the own producer. The other SM's only writes here, so it needs to come after the scratch's use alone.
  MPKC_INLINE void open() const {
    if (ptx::thread() > 0) return;
    u32* tasks = control().operand_tasks + shape_.member();
    const u32 count = *tasks + 1;
    ptx::store_shared_release(tasks, count);
    if constexpr (kHasClusters) {
      if (shape_.sms > 1) ptx::fence_shared_before_copies(), ptx::store_relaxed_in(1 - shape_.member(), tasks, count);
    }
  }

 private:
  const RingShape shape_;
  RingCursor next_;
};

class RingConsumer : public SlotReader {
 public:
  SlotReader operands;

  MPKC_INLINE RingConsumer(RingShape shape, RingShape of_operands) : SlotReader(shape), operands(of_operands) {}
};

class RingProducer {
 public:
  MPKC_INLINE explicit RingProducer(RingShape shape) : shape_(shape) {}

  MPKC_INLINE bool stopped() const { return stopped_; }

  // Fills one slot.
  template <u32 kMostBytes = kSlotBytes>
  MPKC_INLINE void copy(const char* from, u32 bytes, Reuse reuse = Reuse::kReadOnce) {
    fill(bytes, [&](char* to, u64* full) { start_copy<kMostBytes>(to, from, bytes, full, reuse); });
  }

  // Fills the two halves of one slot.
  template <u32 kHalfBytes>
  MPKC_INLINE void copy_halves(const char* first, const char* second, u32 bytes) {
    fill(2 * bytes, [&](char* to, u64* full) {
      start_copy<kHalfBytes>(to, first, bytes, full, Reuse::kReadOnce);
      start_copy<kHalfBytes>(to + kHalfBytes, second, bytes, full, Reuse::kReadOnce);
    });
  }

  // Fills one slot with pieces that lie `stride` bytes apart, and there `slot_stride` apart.
  template <u32 kMostPieces, u32 kPieceBytes>
  MPKC_INLINE void gather(const char* from, u32 pieces, u32 stride, Reuse reuse, u32 bytes = kPieceBytes,
                          u32 slot_stride = kPieceBytes) {
    fill(pieces * bytes, [&](char* to, u64* full) {
      const auto copy_next = [&]() MPKC_INLINE_LAMBDA {
        if (shape_.sms == 1) {
          start_copy<kPieceBytes>(to, from, bytes, full, reuse);
        } else if constexpr (kHasClusters) {
          const u32 own = shape_.member() * (bytes / 2);
          ptx::start_multicast(to + own, from + own, bytes / 2, full);
        }
        to += slot_stride, from += stride;
      };
      // With a branch between two copies, ptxas sets up all their operands for each.
      if (pieces == kMostPieces) {
#pragma unroll
        for (u32 n = 0; n < kMostPieces; ++n) copy_next();
      } else {
#pragma unroll 1
        for (u32 n = 0; n < pieces; ++n) copy_next();
      }
    });
  }

  // Makes all that earlier steps wrote, on any SM, visible to the copies that follow.
  MPKC_INLINE void wait_for_earlier_steps(const Context& c) {
    if (steps_seen_ == c.turn()) return;
    // The flag of a kernel that has stopped makes the number negative.
    while (int(ptx::load_shared_acquire(&control().progress)) < int(c.turn()) && keep_waiting()) {
    }
    order_before_copies();
    steps_seen_ = c.turn();
  }

  // For the operand ring: makes all that a task has waited for visible to the copies that follow. Tasks count from 1.
  MPKC_INLINE void wait_for_task(u32 number) {
    for (u32 member = 0; member < shape_.sms; ++member) {
      while (int(ptx::load_shared_acquire(control().operand_tasks + member) - number) < 0 && keep_waiting()) {
      }
    }
    order_before_copies();
  }

  // Whether the spans that this thread has just read were those of its step. Otherwise the tasks have ended that step
  // without needing anything more of it.
  MPKC_INLINE bool is_in_step(const Context& c) const {
    return ptx::load_shared_acquire(&control().progress) == c.turn();
  }

  // A block must not exit while a copy into its shared memory is under way. The watchdog may have ended by now, so this
  // wait has a bound of its own, which only a copy that never lands can reach, or a slot whose other half was never
  // started.
  MPKC_INLINE void drain() {
    // The threads of a producer warp may have stopped at different slots, whose barriers then never complete.
    if constexpr (!kBulkCopies) return ptx::wait_for_16_byte_copies();
    constexpr u32 kNapNs = 100;
    const u32 most_naps = shape_.sms > 1 ? 1 << 15 : 1 << 20;
#pragma unroll 1
    for (u32 slot = 0, naps = 0; slot < shape_.slots && naps < most_naps;) {
      const u32 barrier = shape_.first_barrier + slot;
      if (ptx::barrier_passed_already(control().full + barrier, ptx::load_shared_acquire(control().armed + barrier))) {
        ++slot;
      } else {
        ptx::sleep(kNapNs), ++naps;
      }
    }
  }

 private:
  template <class Issue>
  MPKC_INLINE void fill(u32 bytes, Issue issue) {
    while (!has_room() && keep_waiting()) {
    }
    if (stopped_) return;
    const u32 barrier = next_.barrier(shape_);
    if constexpr (kBulkCopies) {
      // The warps have read the slot through the generic proxy, and the copy writes it through the async proxy.
      ptx::fence_shared_before_copies();
      ptx::barrier_expect(control().full + barrier, bytes);
    }
    issue(next_.data(shape_), control().full + barrier);
    if constexpr (kBulkCopies) ptx::store_shared_relaxed(control().armed + barrier, next_.phase);
    if constexpr (!kBulkCopies) ptx::barrier_arrive_after_copies(control().full + barrier);
    if (shape_.copies_in_flight != 0) ++in_flight_, ++taken_;
    next_.advance(shape_);
  }

  MPKC_INLINE bool keep_waiting() {
    stopped_ = (ptx::load_shared_acquire(&control().progress) & Control::kStopped) || abandoned(kRingToo);
    return !stopped_;
  }

  // Hand-offs between SMs queue behind these copies. So an SM whose ring is nearly empty, and which is therefore
  // waiting for memory, gets many copies at once; one whose ring is filling up is waiting for a hand-off, and gets few.
  MPKC_INLINE bool has_room() {
    // Readers that have given up free slots whose copies have not landed. With limits, `landing_` guards against that.
    if (shape_.copies_in_flight == 0) {
      return await_barrier(control().empty + next_.barrier(shape_), next_.phase ^ 1) && !abandoned(kRingToo);
    }
    const bool freed =
        taken_ > in_flight_ && ptx::barrier_passed_already(control().empty + freeing_.slot, freeing_.phase);
    const bool landed = in_flight_ > 0 && ptx::barrier_passed_already(control().full + landing_.slot, landing_.phase);
    if (freed) freeing_.advance(shape_), --taken_;
    if (landed) landing_.advance(shape_), --in_flight_;
    return taken_ < shape_.slots && in_flight_ < (u32(shape_.copies_in_flight >> 4 * taken_) & 15);
  }

  const RingShape shape_;
  RingCursor next_, landing_, freeing_;
  u32 in_flight_ = 0, taken_ = 0, steps_seen_ = 0;
  bool stopped_ = false;
};
