// What a launch is given, and where a thread stands in it.
#pragma once
#include "geometry.cuh"

// The generated source defines these. Without movable registers, a task's thread has 168 of them, not 224.
constexpr u32 kRanks = MPKC_RANKS;
constexpr bool kIsFunction = MPKC_ARRAYS > 0;
constexpr bool kBulkCopies = MPKC_BULK_COPIES, kMovableRegisters = MPKC_MOVABLE_REGISTERS;

enum class Fault : u32 { kNone, kEvent, kTags, kLogits, kRing };

struct FaultRecord {
  Fault fault;
  u32 step, iteration, stage, detail;
};

struct Status {
  u32 stop_requested;        // written by the host while the kernel runs
  u32 gave_up;               // an SM of any rank
  FaultRecord first_record;  // of SM 0; those of the other SMs follow
};

// A request starts with one of these for each sequence, as runtime_loader/cuda/request.py writes them. Lists are given
// by their offsets in the request.
struct Sequence {
  u32 token;               // of this step
  u32 given, given_count;  // the tokens of the first steps. Of a prefill's, only those of its rows are here
  u32 first_position, pages, end_tokens, end_token_count;
  u32 counts;  // for each token: bit 31 if it is in the prompt, and how often it is in the output. 0 without penalties
  u32 top_k, seed_low, seed_high;
  u32 logprobs;               // 0, or 1 + the number of likeliest tokens
  float inverse_temperature;  // 0 for greedy
  float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
};

// What the other ranks can reach of a rank's memory. The host has cleared it on all ranks before it launches any.
struct Peer {
  const char* weights;
  u32* arena;     // zero at launch, if it has tags
  u32* counters;  // zero at launch
  Status* status;
};

// An input or an output of a function, in the caller's memory. The strides are in bytes.
struct Array {
  char* address;
  u64 row_stride, head_stride;
};

// The manifest lists these fields in order. Each takes eight bytes. Only rank 0 has results and logits.
struct Launch : Peer {
  char* cache;
  u32* request;
  u32* results;   // [step, row, result_words], in pinned host memory. A function has one word: whether it gave up
  float* logits;  // [step, row, vocabulary], or null
  u32* trace;     // only a profiling build writes it
  alignas(8) u32 cache_pages;
  alignas(8) u32 rows;
  alignas(8) u32 steps;
  alignas(8) u32 result_words;
  alignas(8) u32 patience_us;
#if MPKC_ARRAYS
  alignas(8) u32 first_position;
  Array arrays[MPKC_ARRAYS];
#endif
#if MPKC_RANKS > 1
  alignas(8) u32 rank;
  Peer peers[kRanks];  // this rank is among them

  MPKC_INLINE const Peer& peer(u32 number) const { return peers[number]; }
#else
  static constexpr u32 rank = 0;

  MPKC_INLINE const Peer& peer(u32) const { return *this; }
#endif
};

// The start of shared memory.
struct Control {
  static constexpr u32 kStopped = 1u << 31, kFinished = ~0u;

  u64 full[kMaxSlots], empty[kMaxSlots];
  u32 progress;  // steps that have ended, and kStopped once no other will start
  u32 place;     // the iteration above the low 16 bits, and the command's number in them; at last kFinished
  u32 abandon;
  u32 half;              // see halves.cuh
  u32 broadcast;         // see `first_threads_word`
  u32 armed[kMaxSlots];  // the phase parity of the last copy into each slot
  Sequence sequences[kBatchRows];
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

enum class Entry { kSingle, kBatch, kPrefill };

struct Context {
  const Launch& launch;
  const Entry entry;  // a constant once everything is inlined
  u32 step = 0, iteration = 0, row = 0;
  u32 first_position = 0;  // of row 0, kept at hand
  // Cycles through 1, 2, 3. The arena starts at zero, and a tagged word that is written in one step is written in
  // every later one, so a stale word never carries the current tag. mpkc/ir/verify_tags.py proves it.
  u32 tag = 1;
  u32 tasks_run = 0;                        // in this step; only a profiling build uses it
  u32 arena_start = 0, counters_start = 0;  // of a function's half, in words

  MPKC_INLINE u32* arena() const { return launch.arena + (kIsFunction ? arena_start : 0); }
  MPKC_INLINE u32* counters() const { return launch.counters + (kIsFunction ? counters_start : 0); }
  MPKC_INLINE u32 rows() const { return entry == Entry::kSingle ? 1 : launch.rows; }
  MPKC_INLINE Context at_row(u32 other) const {
    return {launch, entry, step, iteration, other, first_position, tag, tasks_run, arena_start, counters_start};
  }
  MPKC_INLINE Sequence& sequence() const { return control().sequences[entry == Entry::kBatch ? row : 0]; }

  // A prefill rounds its rows up to whole tiles. The added rows repeat the last one's position and token.
  MPKC_INLINE u32 position() const {
#if MPKC_ARRAYS
    return launch.first_position + (entry == Entry::kPrefill ? smaller(row, rows() - 1) : 0);
#else
    if (entry == Entry::kBatch) return sequence().first_position + step;
    return first_position + (entry == Entry::kPrefill ? smaller(row, rows() - 1) : step);
#endif
  }

  MPKC_INLINE u32 length() const { return larger(position() + 1, sequence().first_position + sequence().given_count); }

  MPKC_INLINE u32 token() const {
    return entry == Entry::kPrefill ? launch.request[sequence().given + smaller(row, rows() - 1)] : sequence().token;
  }

  MPKC_INLINE void next_step() {
    ++step;
    tag = tag == 3 ? 1 : tag + 1;
    tasks_run = 0;
  }
};
