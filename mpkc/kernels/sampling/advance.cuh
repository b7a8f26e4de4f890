// Ends a step on one SM: moves each span past the rows that it has accepted, and stops if any span says so.
#pragma once
#include "commands.cuh"
#include "sampling/vocabulary.cuh"

template <class S>
struct Advance : Task {
  static MPKC_INLINE void run(RingConsumer&, const Context& c, u32, u32) {
    // Only in a prefill that goes on are its output rows numbered as its spans are.
    if (c.entry == Entry::kPrefill && c.launch.steps == 1) return;
    mark(c, Moment::kInputsReady);
    if (warp() == 0) {
      bool stops = false;
#pragma unroll 1
      for (u32 first = 0; first < c.spans(); first += 32) stops |= advance(c, first + lane());
      // After a wait has given up, a decision may be any older one, or none.
      stops = ptx::warp_max(stops || abandoned(kOtherSms));
      ptx::sync_warp();  // orders the lanes' spans before the release
      if (lane() == 0) ptx::store_shared_release(&control().progress, (c.step + 1) | (stops ? Control::kStopped : 0));
    }
    sync_task();
  }

 private:
  // Says whether the span stops the launch.
  static MPKC_INLINE bool advance(const Context& c, u32 number) {
    if (number >= c.spans()) return false;
    const Span span = c.table.spans(c.step)[number];
    // The drafts are a span's last rows, and the row before them is always accepted.
    const u32 last = c.entry == Entry::kSingle ? 0 : span.first_row + span.rows - 1;
    u32 row = last - (c.entry == Entry::kSingle ? 0 : smaller(c.table.sequences()[number].drafts, span.rows - 1));
    Words<2> decision;
    S::Decisions::fetch(decision, c.at_row(row), 0);
    while (row < last && decision.word[1] == Decision::kAcceptsNext) S::Decisions::fetch(decision, c.at_row(++row), 0);
    c.table.spans(c.step + 1)[number] = {span.position + row + 1 - span.first_row, number, 1, decision.word[0]};
    return decision.word[1] == Decision::kStops;
  }
};
