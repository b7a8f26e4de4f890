// The masks of structured output. The host makes a step's masks while the step runs, from the tokens of the step before
// and from a round's drafts. runtime_loader/cuda/masks.py is the other end.
//
// One buffer serves all steps: the host writes it again only once every row has its result, which follows all reads.
#pragma once
#include "watchdog.cuh"

MPKC_INLINE bool has_masks(const Context& c) { return c.role == Role::kModel && c.launch.masks; }

// The host has finished its copy of the masks before it raises the count. `FinalSampling` follows this by an event.
MPKC_INLINE void wait_for_masks(const Context& c) {
  while (has_masks(c) && ptx::load_system_acquire(&c.launch.own.status->masked_steps) <= c.step &&
         !abandoned(kOtherSms)) {
  }
}

// Its offset in the request, or 0 if the row has none. After a wait has given up, the table may be anything.
MPKC_INLINE u32 mask_of(const Context& c) {
  return has_masks(c) ? smaller(load_system_word(c.launch.request + c.launch.masks + c.row), c.launch.last_mask) : 0;
}

// The host finds a draft in the last word of the result of the row that feeds it.
MPKC_INLINE void tell_host_of_draft(const Context& c, u32 position, u32 token) {
  if (!c.launch.masks || c.rank() > 0 || ptx::block() > 0) return;
  const u32 row = c.round() * c.launch.outputs + c.span().first_row + position - c.span().position;
  store_system_word(c.launch.results + (row + 1) * c.launch.result_words - 1, token);
}
