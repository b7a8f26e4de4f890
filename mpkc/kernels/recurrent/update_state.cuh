// The recurrent form of a matrix state, row by row. The state is [head][value][key element] in FP32, and the ring
// brings each span's part of it. A few neighbouring lanes have one value, and keep its part in registers through the
// span.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "recurrent/slots.cuh"

template <class S>
struct UpdateState : Task {
  using State = RecurrentState<typename S::State>;
  static constexpr u32 kLanes = kThreads / S::kUnitValues, kQuads = ceil_div(S::kKeySize, 4 * kLanes);
  static constexpr u32 kParts = ceil_div(S::kValueSize, S::kUnitValues), kSlotValues = S::kUnitValues / S::kUnitSlots;

  struct alignas(16) Inputs {
    float query[S::kKeySize], key[S::kKeySize], values[S::kUnitValues], decay, rate;
  };

  struct Scratch {
    Inputs of_row[smaller(S::kRows, kBatchRows)];
  };

  // Every span takes a slot, so the tasks cannot end a step, and move the spans on, before this has read them.
  static MPKC_INLINE void produce(RingProducer& ring, const Context& task, u32 unit, u32) {
    ring.wait_for_earlier_steps(task);
#pragma unroll 1
    for (u32 row = 0; row < task.rows() && !ring.stopped(); ++row) {
      if (const Context c = task.at_row(row); c.row_in_span() == 0) {
        const u32* state = c.past() ? State::before_span(c) : State::any_slot(c);
#pragma unroll
        for (u32 done = 0; done < S::kUnitValues; done += kSlotValues) {
          if (done >= values(unit)) break;
          ring.copy(reinterpret_cast<const char*>(state + (first_value(unit) + done) * S::kKeySize),
                    4 * smaller(kSlotValues, values(unit) - done) * S::kKeySize);
        }
      }
    }
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& task, u32 unit, u32) {
    Words<4> state[kQuads] = {};
    // For one row, the wait for the inputs hides the state's way into registers.
    if (task.entry == Entry::kSingle) take_state(ring, task, unit, state);
#pragma unroll 1
    for (u32 first = 0; first < task.rows(); first += kBatchRows) {
      const u32 rows = smaller(kBatchRows, task.rows() - first);
      stage_inputs(task.at_row(first), rows, unit);
#pragma unroll 1
      for (u32 row = first; row < first + rows; ++row) {
        const Context c = task.at_row(row);
        if (task.entry != Entry::kSingle && c.row_in_span() == 0) take_state(ring, c, unit, state);
        update(c, unit, state);
      }
      sync_task();
    }
  }

 private:
  static MPKC_INLINE u32 first_value(u32 unit) {
    return unit / kParts * S::kValueSize + unit % kParts * S::kUnitValues;
  }
  static MPKC_INLINE u32 values(u32 unit) {
    return smaller(S::kUnitValues, S::kValueSize - unit % kParts * S::kUnitValues);
  }
  static MPKC_INLINE u32 own_value() { return ptx::thread() / kLanes; }

  // The first key element of this thread's quad `n`. Neighbouring lanes have neighbouring quads.
  static MPKC_INLINE u32 element(u32 n) { return 4 * (n * kLanes + ptx::thread() % kLanes); }
  static MPKC_INLINE bool exists(u32 n) { return S::kKeySize % (4 * kLanes) == 0 || element(n) < S::kKeySize; }

  // A thread past the unit's last value gets stale bytes, and stores nothing.
  static MPKC_INLINE void take_state(RingConsumer& ring, const Context& c, u32 unit, Words<4> (&state)[kQuads]) {
#pragma unroll
    for (u32 n = 0; n < kQuads; ++n) state[n] = {};
#pragma unroll
    for (u32 part = 0; part < S::kUnitSlots; ++part) {
      if (part * kSlotValues >= values(unit)) break;
      const Held slot = ring.acquire();
      const char* own = slot.data + 4 * (own_value() % kSlotValues) * S::kKeySize;
#pragma unroll
      for (u32 n = 0; n < kQuads; ++n) {
        if (exists(n) && c.past() && own_value() / kSlotValues == part) {
          ptx::load_shared(state[n].word, own + 4 * element(n));
        }
      }
      ring.release(slot);
    }
  }

  // The first warps take a query or a key each, and the last threads a value each, so one row's loads all overlap.
  static MPKC_INLINE void stage_inputs(const Context& task, u32 rows, u32 unit) {
    mark(task, Moment::kStreamReady);
    const u32 head = unit / kParts, key_head = head / (S::kHeads / S::kKeyHeads);
#pragma unroll 1
    for (u32 n = warp(); n < 2 * rows; n += kWarps) {
      const Context c = task.at_row(task.entry == Entry::kSingle ? 0 : task.row + n / 2);
      Inputs& to = scratch<Scratch>().of_row[c.row % kBatchRows];
      n % 2 ? stage<typename S::Keys>(c, key_head, to.key) : stage<typename S::Queries>(c, key_head, to.query);
    }
#pragma unroll 1
    for (u32 n = kThreads - 1 - ptx::thread(); n < rows * S::kUnitValues; n += kThreads) {
      const Context c = task.at_row(task.entry == Entry::kSingle ? 0 : task.row + n / S::kUnitValues);
      const u32 g = first_value(unit) + smaller(n % S::kUnitValues, values(unit) - 1);
      Element<typename S::Values> value;
      Element<typename S::LogDecays> log_decay;
      Element<typename S::Rates> rate;
      value.start(c, g), log_decay.start(c, head), rate.start(c, head);
      Inputs& to = scratch<Scratch>().of_row[c.row % kBatchRows];
      const float scalars[2] = {fn::exp(log_decay.finish(c, head)), rate.finish(c, head)};
      to.values[n % S::kUnitValues] = value.finish(c, g);
      if (n % S::kUnitValues == 0) to.decay = scalars[0], to.rate = scalars[1];
    }
    sync_task();
    mark(task, Moment::kInputsReady);
  }

  template <class F>
  static MPKC_INLINE void stage(const Context& c, u32 key_head, float* to) {
    sweep<F, 32>(c, key_head, nullptr, [&](u32 i, const auto& elements) {
#pragma unroll
      for (u32 e = 0; e < F::kWidth; ++e) to[i + e] = elements[e];
    });
  }

  // The output comes from the old state, so that its sums and those of the correction share one round of shuffles.
  static MPKC_INLINE void update(const Context& c, u32 unit, Words<4> (&state)[kQuads]) {
    const Inputs& in = scratch<Scratch>().of_row[c.row % kBatchRows];
    Words<4> keys[kQuads] = {};
    float by_key = 0, by_query = 0, overlap = 0;
#pragma unroll
    for (u32 n = 0; n < kQuads; ++n) {
      if (!exists(n)) continue;
      Words<4> query;
      ptx::load_shared(keys[n].word, in.key + element(n));
      ptx::load_shared(query.word, in.query + element(n));
#pragma unroll
      for (u32 e = 0; e < 4; ++e) {
        by_key += state[n][e] * keys[n][e], by_query += state[n][e] * query[e], overlap += keys[n][e] * query[e];
      }
    }
    const auto total = [](float part) { return across_warp<kLanes>(part, [](float a, float b) { return a + b; }); };
    const float decay = in.decay;
    const float change = in.rate * (in.values[own_value()] - (S::kDeltaRule ? decay * total(by_key) : 0));
    const float output = decay * total(by_query) + change * total(overlap);
    if (own_value() >= values(unit)) return;
    const u32 value = first_value(unit) + own_value();
    if (ptx::thread() % kLanes == 0) S::Output::template store<1>(c, value, {output});
#pragma unroll
    for (u32 n = 0; n < 4 * kQuads; ++n) {
      state[n / 4].word[n % 4] = ptx::as_bits(decay * state[n / 4][n % 4] + change * keys[n / 4][n % 4]);
    }
    State::for_each_slot_after_row(c, [&](u32* slot) {
#pragma unroll
      for (u32 n = 0; n < kQuads; ++n) {
        if (exists(n)) ptx::store_relaxed(slot + value * S::kKeySize + element(n), state[n].word);
      }
    });
  }
};
