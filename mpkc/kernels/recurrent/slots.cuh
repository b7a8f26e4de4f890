// Which slots of a recurrent state a row reads and writes. `Slots` in runtime_loader/scheduling/backend.py has the
// rules.
//
// A row that may turn out to be the last accepted one writes a slot of its own. So rejecting drafts undoes nothing: the
// next step reads the slot that belongs to its position. The events that end a step order the slots' words.
#pragma once
#include "state.cuh"

template <class Part>
class RecurrentState {
 public:
  static MPKC_INLINE const u32* before_span(const Context& c) {
    return words(c, c.step == 0 ? slots(c).initial : after(c, c.past()));
  }

  // Memory that may be read where a span has no state yet.
  static MPKC_INLINE const u32* any_slot(const Context& c) { return words(c, 0); }

  template <class Visit>
  static MPKC_INLINE void for_each_slot_after_row(const Context& c, Visit visit) {
    const u32 tokens = c.position() + 1, later_rows = c.span_rows() - 1 - c.row_in_span();
    if (later_rows <= c.sequence().drafts) visit(words(c, after(c, tokens)));
    const u32 snapshot = slots(c).snapshot;
    if (tokens % kPageTokens == 0 && later_rows < kPageTokens && snapshot != kNoSlot) visit(words(c, snapshot));
  }

 private:
  static constexpr u32 kNoSlot = ~0u;

  static MPKC_INLINE const Slots& slots(const Context& c) { return *reinterpret_cast<const Slots*>(Part::table(c)); }

  static MPKC_INLINE u32 after(const Context& c, u32 tokens) {
    return reinterpret_cast<const u32*>(&slots(c) + 1)[tokens % slots(c).ring_size];
  }

  static MPKC_INLINE u32* words(const Context& c, u32 slot) {
    return reinterpret_cast<u32*>(Part::layer(c) + slot * Part::kUnitBytes);
  }
};
