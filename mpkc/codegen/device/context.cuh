// Where a thread stands in a launch, and how it finds a row's position, token and state.
//
// The generated source declares the structs that the host fills, such as `Launch` and `Sequence`, from
// runtime_loader/cuda/structs.py, which also explains their fields.
#pragma once
#include "geometry.cuh"

// The generated source defines these. Without movable registers, a task's thread has 168 of them, not 224.
constexpr u32 kRanks = MPKC_RANKS;
constexpr bool kIsFunction = MPKC_ARRAYS > 0;
constexpr bool kBulkCopies = MPKC_BULK_COPIES, kMovableRegisters = MPKC_MOVABLE_REGISTERS;
constexpr bool kHasClusters = MPKC_CLUSTERS;  // in any entry point

// `Drafting` in runtime_loader/artifact/manifest.py explains these.
struct Drafter {
  static constexpr bool kExists = MPKC_DRAFTER, kFollows = MPKC_DRAFTER_FOLLOWS;
  static constexpr u32 kSpanRows = MPKC_DRAFTER_SPAN_ROWS, kLead = MPKC_DRAFTER_LEAD, kBlank = MPKC_DRAFTER_BLANK;
  static constexpr u32 kShift = kLead > 1 ? kLead - 1 : 0;
};

// The start of shared memory.
struct Control {
  static constexpr u32 kStopped = 1u << 31, kFinished = ~0u;

  u64 full[kMaxSlots], empty[kMaxSlots];
  const Spills* spills;  // of compressed weights
  u32 progress;          // the steps of all programs that have ended, and kStopped once no other will start
  u32 place;             // the iteration above the low 16 bits, and the command's number in them; at last kFinished
  u32 abandon;           // see watchdog.cuh
  u32 half;              // see halves.cuh
  u32 broadcast;         // see `first_threads_word`
  u32 operand_tasks[2];  // for each SM of the cluster: how many of its tasks have opened the operand ring
  u32 armed[kMaxSlots];  // the phase parity of the last copy into each slot
};
static_assert(sizeof(Control) <= kControlBytes);

MPKC_INLINE Control& control() { return *reinterpret_cast<Control*>(ptx::shared_memory()); }

// Shared memory that a task has to itself, from its start to the barrier with which it ends.
template <class Scratch>
MPKC_INLINE Scratch& scratch() {
  return *reinterpret_cast<Scratch*>(ptx::shared_memory() + kControlBytes);
}

// Gives all of a task's threads the word that its first thread has. A task may call this once.
MPKC_INLINE u32 first_threads_word(u32 word) {
  if (ptx::thread() == 0) control().broadcast = word;
  sync_task();
  return control().broadcast;
}

// Successive positions of one sequence, which are successive rows of a step.
struct alignas(16) Span {
  u32 position, first_row, rows;
  u32 token;  // the token of its first row
};

// The table of spans, of which each SM has a copy in shared memory. `Schedule.table_bytes` has the same layout.
//
// `Advance` writes the next step's spans while the producer warp may still read this step's, so steps take turns
// between two sets. A step after the first has one row for each span, and needs no map from rows to spans. In rounds,
// the table has the spans that the model verifies, which keep their rows. The drafter's follow from those.
struct SpanTable {
  u32 offset, max_spans;

  MPKC_INLINE Span* spans(u32 step) const {
    return reinterpret_cast<Span*>(ptx::shared_memory() + offset) + (max_spans > 1 ? step % 2 * max_spans : 0);
  }
  MPKC_INLINE Sequence* sequences() const { return reinterpret_cast<Sequence*>(spans(0) + 2 * max_spans); }
  MPKC_INLINE u32* output_rows() const { return reinterpret_cast<u32*>(sequences() + max_spans); }
  MPKC_INLINE unsigned char* row_spans() const { return reinterpret_cast<unsigned char*>(output_rows() + max_spans); }
};

// Entry points differ in how many rows they hold: one, those of an `mma`, or many blocks of a `wgmma`.
enum class Entry { kSingle, kBatch, kPrefill };

// In a round, each program takes whole steps: first one to follow, then those that draft, and last the model's.
enum class Role { kModel, kFollow, kDraft };

// The rows of a prefill that a stage runs on. `Subset` in mpkc/ir/rows.py explains them.
enum class Subset { kAll, kOutputs, kDecoding };

struct Context {
  const Launch& launch;
  // These four are constants once everything is inlined.
  Entry entry;
  Role role;
  SpanTable table;
  Subset subset = Subset::kAll;  // what `row` counts
  u32 step = 0;                  // counts those of its own program
  u32 iteration = 0, row = 0;
  u32 stage = 0;           // for code that several stages share
  u32 expert = 0;          // in the epilogue of a matmul with experts: whose vectors it reads
  u32 first_position = 0;  // the first span's position in the first step, which is all that one row needs
  // 1, and then 2 and 3 in turn. mpkc/ir/verify_tags.py proves that a stale word never carries the current one.
  u32 tag = 1;
  u32 tasks_run = 0;                        // counts this step's tasks; only a profiling build uses it
  u32 arena_start = 0, counters_start = 0;  // where its program's part or a function's half begins, in words

  MPKC_INLINE u32* arena() const { return launch.own.arena + (kIsFunction || role != Role::kModel ? arena_start : 0); }
  MPKC_INLINE u32* counters() const {
    return launch.own.counters + (kIsFunction || role != Role::kModel ? counters_start : 0);
  }
  MPKC_INLINE u32 rank() const { return kRanks == 1 ? 0 : launch.rank; }
  MPKC_INLINE const Peer& peer(u32 number) const { return kRanks == 1 ? launch.own : launch.peers[number]; }

  MPKC_INLINE u32 spans() const { return entry == Entry::kSingle ? 1 : launch.spans; }

  MPKC_INLINE bool is_in_rounds() const {
    return Drafter::kExists && entry == Entry::kBatch && subset == Subset::kAll &&
           (role != Role::kModel || launch.drafts > 0);
  }

  // Whether its program takes a step for each draft.
  MPKC_INLINE bool drafts_one() const { return role == Role::kDraft && Drafter::kSpanRows > 0; }
  MPKC_INLINE u32 drafting_steps() const { return Drafter::kSpanRows > 0 ? launch.drafts : 1; }
  MPKC_INLINE u32 round() const { return drafts_one() ? step / launch.drafts : step; }
  MPKC_INLINE u32 earlier_drafts() const { return drafts_one() ? step % launch.drafts : 0; }

  // The steps of all programs before this one.
  MPKC_INLINE u32 turn() const {
    if (!is_in_rounds()) return step;
    const u32 drafters = Drafter::kFollows + drafting_steps();
    const u32 own = role == Role::kFollow ? 0 : role == Role::kDraft ? Drafter::kFollows + earlier_drafts() : drafters;
    return round() * (drafters + 1) + own;
  }

  // ptxas cannot tell that this is 0. No launch has so many steps.
  MPKC_INLINE u32 unknown_zero() const { return step >> 31; }

  MPKC_INLINE u32 rows() const {
    if (entry == Entry::kSingle) return 1;
    if (subset != Subset::kAll) return subset == Subset::kOutputs ? launch.outputs : launch.decoding;
    return drafts_one() ? launch.spans * Drafter::kSpanRows : has_first_rows() ? launch.rows : launch.spans;
  }

  // The number of a prefill's first span, and first row, that does not decode.
  MPKC_INLINE u32 first_prompt() const { return table.max_spans == 1 ? 0 : launch.decoding; }

  MPKC_INLINE Context at_row(u32 other) const {
    Context moved = *this;
    moved.row = other;
    return moved;
  }

  MPKC_INLINE Context of_expert(u32 chosen) const {
    Context own = *this;
    own.expert = chosen;
    return own;
  }

  MPKC_INLINE Context of_subset(Subset rows) const {
    Context some = *this;
    some.subset = rows;
    if (rows == Subset::kDecoding) some.entry = Entry::kBatch;
    return some;
  }

  // A prefill rounds its rows up to whole tiles. The added rows repeat the last one.
  MPKC_INLINE u32 step_row() const {
    return subset == Subset::kOutputs ? table.output_rows()[row]
           : entry == Entry::kPrefill ? smaller(row, rows() - 1)
                                      : row;
  }

  MPKC_INLINE const Span& span() const { return table.spans(round())[span_number()]; }
  MPKC_INLINE const Sequence& sequence() const { return table.sequences()[span_number()]; }
  MPKC_INLINE bool has_long_spans() const { return entry != Entry::kSingle && subset != Subset::kDecoding; }
  MPKC_INLINE u32 span_rows() const { return drafts_one() ? Drafter::kSpanRows : has_long_spans() ? span().rows : 1; }

  MPKC_INLINE u32 row_in_span() const {
    return drafts_one() ? row % larger(Drafter::kSpanRows, 1) : has_long_spans() ? step_row() - span().first_row : 0;
  }

  // The positions that the sequence's state holds from earlier steps. A drafter follows the round before.
  MPKC_INLINE u32 past() const {
    if (role == Role::kFollow) return table.spans(step + 1)[span_number()].position;
    if (drafts_one()) return span().position + earlier_drafts() + 1 - Drafter::kShift - Drafter::kSpanRows;
    return entry == Entry::kSingle ? first_position + step : span().position;
  }

  MPKC_INLINE u32 position() const { return past() + row_in_span(); }
  MPKC_INLINE u32 length() const { return larger(position() + 1, sequence().known); }

  // The position of the token after which the row chooses one.
  MPKC_INLINE u32 chooses_after() const { return position() + (role == Role::kDraft ? Drafter::kLead - 1 : 0); }

  // For a known token or a draft. In rounds, all SMs write each new one as they end a step, and each reads its own
  // write or an equal one. A step's events order those writes before any of a later step.
  MPKC_INLINE u32* token_place(u32 at) const { return launch.request + (sequence().tokens + at - sequence().start); }
  MPKC_INLINE u32 token_at(u32 at) const { return Drafter::kExists ? load_word(token_place(at)) : *token_place(at); }

  MPKC_INLINE u32 token() const {
    if (role == Role::kFollow || drafts_one()) return token_at(position() + Drafter::kShift);
    return row_in_span() == 0 ? span().token : role == Role::kDraft ? Drafter::kBlank : token_at(position());
  }

  MPKC_INLINE void next_step() {
    ++step;
    tag = tag == 3 ? 2 : tag + 1;
    tasks_run = 0;
  }

  // A prefill has further steps only if all its rows decode, so its maps of rows hold for those too.
  MPKC_INLINE bool has_first_rows() const { return entry == Entry::kPrefill || step == 0 || is_in_rounds(); }

  MPKC_INLINE u32 span_number() const {
    if (drafts_one()) return row / larger(Drafter::kSpanRows, 1);
    return table.max_spans == 1 ? 0 : has_long_spans() && has_first_rows() ? table.row_spans()[step_row()] : row;
  }

  // For one thread of the task that ends a step, after all that it has written.
  MPKC_INLINE void end_step(bool stops = false) const {
    ptx::store_shared_release(&control().progress, (turn() + 1) | (stops ? Control::kStopped : 0));
  }
};

struct Range {
  u32 first, end;
};

// The rows of a task whose units are rows or, in a prefill, even shares of them. The range may be reversed if empty.
template <class S>
MPKC_INLINE Range rows_of(const Context& c, u32 first, u32 count) {
  if constexpr (S::kShares > 0) {
    return {first * c.rows() / S::kShares, (first + count) * c.rows() / S::kShares};
  } else {
    return {first, smaller(first + count, c.rows())};
  }
}
