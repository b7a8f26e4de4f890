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
      if (lane() == 0) c.end_step(stops);
    }
    sync_task();
  }

 private:
  // Says whether the span stops the launch.
  static MPKC_INLINE bool advance(const Context& c, u32 number) {
    if (number >= c.spans()) return false;
    const Span span = c.table.spans(c.step)[number];
    const Sequence& sequence = c.table.sequences()[number];
    // The drafts are a span's last rows, and the row before them is always accepted.
    const u32 last = c.entry == Entry::kSingle ? 0 : span.first_row + span.rows - 1;
    u32 row = last - (c.entry == Entry::kSingle ? 0 : smaller(sequence.drafts, span.rows - 1));
    Words<2> decision;
    for (;; ++row) {
      S::Decisions::fetch(decision, c.at_row(row), 0);
      if (sequence.counts && span.position + row + 1 - span.first_row >= sequence.known) {
        count(c, sequence, decision.word[0]);
      }
      if (row == last || decision.word[1] != Decision::kAcceptsNext) break;
    }
    const u32 position = span.position + row + 1 - span.first_row, token = decision.word[0];
    if (!c.is_in_rounds()) {
      c.table.spans(c.step + 1)[number] = {position, number, 1, token};
      return decision.word[1] == Decision::kStops;
    }
    c.table.spans(c.step + 1)[number] = {position, span.first_row, span.rows, token};
    ptx::store_relaxed<1>(c.at_row(row).token_place(position), {token});
    return decision.word[1] == Decision::kStops || position - sequence.start >= c.launch.steps;
  }

  // `mpkc_count` has the known tokens. A new one is counted by the SM that has its share of the vocabulary, once all
  // rows have decided. The next step's first event orders that before the other SMs' reads.
  static MPKC_INLINE void count(const Context& c, const Sequence& sequence, u32 token) {
    if (c.rank() > 0 || token / share_size(S::kVocabulary, S::kSms) != ptx::block()) return;
    u32* count = c.launch.request + sequence.counts + token;
    ptx::store_relaxed<1>(count, {load_word(count) + 1});
  }
};

// Ends a drafter's step on one SM: adds its drafts to the sequences' tokens.
template <class S>
struct KeepDrafts : Task {
  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32, u32) {
    mark(task, Moment::kInputsReady);
    if (warp() == 0) {
      const Context c = task.at_row(smaller(lane(), task.rows() - 1));
      if (lane() == c.row && (c.drafts_one() ? c.row_in_span() + 1 == c.span_rows() : c.row_in_span() > 0)) {
        Words<2> decision;
        S::Decisions::fetch(decision, c, 0);
        ptx::store_relaxed<1>(c.token_place(c.chooses_after() + 1), {decision.word[0]});
        tell_host_of_draft(c, c.chooses_after() + 1, decision.word[0]);
      }
      ptx::sync_warp();
      if (lane() == 0) c.end_step();
    }
    sync_task();
  }
};
