// The persistent kernel: each SM walks its list of commands once for each step.
#pragma once
#include "events.cuh"
#include "halves.cuh"
#include "ring.cuh"
#include "trace.cuh"

// A kind of task is a template over its generated stage. It replaces what it needs of this, and adds
// `run(ring, context, first, count)`, which all task threads call and which ends with a barrier unless it did nothing.
struct Task {
  struct Scratch {};

  // Issues its copies, on the producer warp's threads.
  static MPKC_INLINE void produce(RingProducer&, const Context&, u32 first, u32 count) {}
};

// The drafter's programs, if it has any, share the ring and the table of the model's.
template <class Program, class... Drafters>
class Megakernel {
 public:
  static MPKC_INLINE void main(const Launch& launch) {
    load_list<Program>(), (load_list<Drafters>(), ...);
    load_table(launch, {kTableOffset, Program::kSpans});
    if ((kCallsTasks<Program> || ... || kCallsTasks<Drafters>) && ptx::thread() == 96) *shared_launch() = launch;
    if (ptx::thread() == 32) Halves<Program>::choose(launch);
    if (ptx::thread() == 64) {
      for (u32 slot = 0; slot < ring_shape(launch).slots + operand_slots(launch.rows); ++slot) {
        ptx::barrier_init(control().full + slot, kProducerThreads);
        ptx::barrier_init(control().empty + slot,
                          kWarps * (slot < ring_shape(launch).slots ? 1 : Program::kClusterSms));
        control().armed[slot] = 1;  // the parity that a new barrier has passed
      }
      control().progress = control().place = control().abandon = 0;
      control().spills = reinterpret_cast<const Spills*>(launch.own.weights);
      control().operand_tasks[0] = control().operand_tasks[1] = 0;
      if constexpr (kBulkCopies) ptx::fence_shared_before_copies();
    }
    if constexpr (Program::kClusterSms > 1) {
      ptx::sync_cluster();
    } else {
      ptx::sync_block();
    }

    Context c = first_context<Program>(launch);
    if (ptx::thread() < kThreads) {
      if constexpr (kMovableRegisters) ptx::grow_registers<kTaskRegisters>();
      run_tasks(c, RingConsumer(ring_shape(launch), operand_ring_shape(launch)));
      // A block must not exit while the other can still reach into its shared memory.
      if constexpr (Program::kClusterSms > 1) ptx::sync_cluster();
    } else {
      if constexpr (kMovableRegisters) ptx::shrink_registers<3 * 168 - 2 * kTaskRegisters>();
      const u32 helper = warp() - kWarps;
      if (helper * 32 < kProducerThreads && is_producer()) run_producer(c, RingProducer(ring_shape(launch)));
      if constexpr (Program::kHasOperandRing) {
        if (helper == 1 && is_producer()) run_operand_producer(c, RingProducer(operand_ring_shape(launch)));
      }
      if (helper == 3) Halves<Program>::clear_the_other(c);
      if (lane() == 0 && helper == 3) watch(launch, describe);
    }
  }

 private:
  // All three groups of four warps start with 168. A prefill's producer warp has more addresses to keep.
  static constexpr int kTaskRegisters = Program::kEntry == Entry::kPrefill ? 216 : 224;
  // The compiler's time grows with the square of a function's size, and a call costs a task some 0.3 us. So a prefill
  // calls its tasks, and so does a large batch. A `wgmma` is always inlined, or ptxas would let none overlap.
  template <class P>
  static constexpr bool kCallsTasks = P::kEntry == Entry::kPrefill || (P::kEntry == Entry::kBatch && P::kStages > 20);
  static constexpr u32 kRingOffset = kControlBytes + Program::kScratchBytes;
  static constexpr u32 kTableOffset = kRingOffset + Program::kRingSlots * Program::kSlotStride;
  static constexpr u32 kListOffset = kTableOffset + Program::kTableBytes;
  static_assert(kListOffset + (Program::kListLength + ... + Drafters::kListLength) * sizeof(Command) <=
                Program::kSharedBytes);
  static constexpr u32 kScratchSlots = Program::kHasOperandRing ? Program::kScratchBytes / kSlotBytes : 0;
  static constexpr bool kLendsLargeSlots = 2 * Program::kSlotStride >= 3 * kSlotBytes;  // two for three

  // The operand ring runs on from the scratch into the other ring's first slots. More rows need more of them, and few
  // rows are bound by memory, and need their weights fetched far ahead.
  static MPKC_INLINE u32 lent_slots(u32 rows) {
    if constexpr (!Program::kHasOperandRing) return 0;
    const u32 wanted = rows <= 64 ? 3 : rows <= 128 ? 4 : 6, spare = larger(Program::kRingSlots, 4) - 4;
    const u32 lacking = larger(wanted, kScratchSlots) - kScratchSlots;
    return kLendsLargeSlots ? smaller(ceil_div(2 * lacking, 3), spare) : smaller(lacking, spare * 2 / 3);
  }

  static MPKC_INLINE u32 operand_slots(u32 rows) {
    return kScratchSlots + lent_slots(rows) * (2 + kLendsLargeSlots) / 2;
  }

  static MPKC_INLINE RingShape ring_shape(const Launch& launch) {
    const u32 lent = lent_slots(launch.rows);
    return {kRingOffset + lent * Program::kSlotStride, Program::kRingSlots - lent, Program::kSlotStride,
            Program::kCopiesInFlight};
  }

  static MPKC_INLINE RingShape operand_ring_shape(const Launch& launch) {
    return {kControlBytes, operand_slots(launch.rows), kSlotBytes, 0, ring_shape(launch).slots, Program::kClusterSms};
  }

  template <class P>
  static MPKC_INLINE Context first_context(const Launch& launch) {
    constexpr SpanTable kTable{kTableOffset, Program::kSpans};
    Context c{.launch = launch, .entry = P::kEntry, .role = P::kRole, .table = kTable};
    c.first_position = kTable.spans(0)->position, c.arena_start = P::kArenaStart, c.counters_start = P::kCountersStart;
    Halves<Program>::enter(c);
    return c;
  }

  // It ends the table's memory.
  static MPKC_INLINE Launch* shared_launch() { return reinterpret_cast<Launch*>(list()) - 1; }
  static MPKC_INLINE Command* list() { return reinterpret_cast<Command*>(ptx::shared_memory() + kListOffset); }

  template <class P>
  static MPKC_INLINE void load_list() {
#pragma unroll 1
    for (u32 n = ptx::thread(); n < P::kListLength; n += kBlockThreads) {
      list()[P::kFirstCommand + n] = P::lists()[ptx::block() * P::kListLength + n];
    }
  }

  // The list starts at the first warp and the table at the last ones, so that their loads overlap.
  static MPKC_INLINE void load_table(const Launch& launch, SpanTable table) {
    const u32 spans = Program::kSpans == 1 ? 1 : launch.spans, from_last = kBlockThreads - 1 - ptx::thread();
    const auto copy = [&](void* to, u32 offset, u32 words) {
#pragma unroll 1
      for (u32 n = from_last; n < words; n += kBlockThreads) static_cast<u32*>(to)[n] = launch.request[offset + n];
    };
    copy(table.sequences(), 0, spans * sizeof(Sequence) / 4);
    if (Program::kSpans > 1) copy(table.row_spans(), launch.row_spans, ceil_div(launch.rows, 4));
    if (Program::kEntry == Entry::kPrefill) copy(table.output_rows(), launch.output_rows, launch.outputs);
    if (const u32 n = ptx::thread() - 128; n < spans) {
      // A function's request is the same for all calls, so its position and its rows come with the launch.
      const Sequence& first = reinterpret_cast<const Sequence*>(launch.request)[n];
      const u32 rows = kIsFunction && Program::kEntry == Entry::kPrefill ? launch.rows : first.rows;
      table.spans(0)[n] = {kIsFunction ? launch.first_position : first.start, first.first_row, rows, first.first_token};
      // The host has brought the drafter's state up to the position before the anchor.
      if constexpr (sizeof...(Drafters) > 0) table.spans(1)[n].position = first.start - 1;
    }
  }

  // Where a loop has several bodies, each iteration runs the commands of one.
  template <class P>
  static MPKC_INLINE bool applies(const Command& command, u32 iteration) {
    const bool is_awaited = command.opcode != kWaitPrevious || P::runs(command.awaited_stage(), iteration - 1);
    return P::runs(command.stage(), iteration) && is_awaited;
  }

  template <class S>
  static MPKC_INLINE Context context_of(const Context& c, const Command& run) {
    Context own = c.of_subset(S::kSubset);
    own.stage = run.a;
    return own;
  }

  struct Progress {
    u32 step, iteration, tag, tasks_run;
  };

  // Gives the ring's new place. A function cannot name the kernel's argument, so it gets the copy in shared memory.
  template <class Kind, class S>
  static MPKC_CALLED u32 call(const Launch* __restrict__ launch, Progress at, u32 place, u32 first, u32 count) {
    Context c = first_context<typename S::Entry>(*launch);
    c.step = at.step, c.iteration = at.iteration, c.tag = at.tag, c.tasks_run = at.tasks_run;
    RingConsumer ring(ring_shape(*launch), operand_ring_shape(*launch));
    ring.go_to(place);
    Kind::run(ring, c.of_subset(S::kSubset), first, count);
    return ring.place();
  }

  static MPKC_INLINE FaultRecord describe(u32 place) {
    const Command& command = list()[place & 0xffff];
    const u32 iteration = place >> 16;
    const Fault fault = command.opcode == kRun ? kTagsFault : kEventFault;
    u32 first_stage = 0;
    ((first_stage = (place & 0xffff) >= Drafters::kFirstCommand ? Drafters::kFirstStage : first_stage), ...);
    return {fault, 0, iteration, first_stage + command.stage(), command.counter(iteration)};
  }

  template <class P, class Visit>
  static MPKC_INLINE void walk_step(Context& c, Visit visit) {
    for (u32 next = P::kFirstCommand, segment_start = next; next < P::kFirstCommand + P::kListLength;) {
      const Command command = list()[next++];
      if (command.opcode != kEndSegment) {
        if (applies<P>(command, c.iteration)) visit(command, next - 1);
      } else if (++c.iteration < command.b) {
        next = segment_start;
      } else {
        c.iteration = 0, segment_start = next;
      }
    }
  }

  // Calls `take(program, context)` for the drafter's steps of the model's next round.
  template <class Take>
  static MPKC_INLINE void for_each_drafter_step(const Context& model, Take take) {
    if (!model.is_in_rounds()) return;
    (for_each_step_of<Drafters, Role::kFollow>(model, take), ...);
    (for_each_step_of<Drafters, Role::kDraft>(model, take), ...);
  }

  template <class P, Role kRole, class Take>
  static MPKC_INLINE void for_each_step_of(const Context& model, Take take) {
    if constexpr (P::kRole == kRole) {
      Context c = first_context<P>(model.launch);
      const u32 steps = c.drafts_one() ? c.drafting_steps() : 1;
#pragma unroll 1
      for (c.step = model.step * steps; c.step < (model.step + 1) * steps; ++c.step) {
        c.tag = c.step == 0 ? 1 : 3 - c.step % 2, c.tasks_run = 0;
        take(P{}, c);
      }
    }
  }

  static MPKC_INLINE void run_tasks(Context& c, RingConsumer ring) {
    // A list without work has no barrier, so thread 0 may have ended it before another warp starts the first step.
    for (; c.step < c.launch.steps && (c.step == 0 || !(control().progress & Control::kStopped)); c.next_step()) {
      for_each_drafter_step(c, [&]<class P>(P, Context& own) MPKC_INLINE_LAMBDA { run_step<P>(own, ring); });
      run_step<Program>(c, ring);
    }
    if (ptx::thread() > 0) return;
    // After a wait has given up, the producer warp may have more for the tasks than they took, and must not wait for
    // room.
    ptx::store_shared_release(&control().progress, c.turn() | Control::kStopped);
    ptx::store_shared_relaxed(&control().place, Control::kFinished);
  }

  template <class P>
  static MPKC_INLINE void run_step(Context& c, RingConsumer& ring) {
    walk_step<P>(c, [&](const Command& command, u32 number) MPKC_INLINE_LAMBDA {
      if (command.opcode == kSkip) return;
      if (command.opcode == kSignal) {
        // The barrier that ended the task has ordered every thread's writes before this release. A release is slow,
        // so successive ones go to different warps, and none to the warp that waits.
        if (ptx::thread() == (1 + number % 4) * 32) signal_event(c, command);
        return;
      }
      if (ptx::thread() == 0) ptx::store_shared_relaxed(&control().place, c.iteration << 16 | number);
      if (command.opcode == kRun) {
        mark(c, Moment::kStart);
        P::with_code(command.a, [&]<class Kind, class S>(Kind, S) MPKC_INLINE_LAMBDA {
          static_assert(sizeof(typename Kind::Scratch) <= Program::kScratchBytes);
          if constexpr (kCallsTasks<P> && !S::kUsesWgmma) {
            const Progress at{c.step, c.iteration, c.tag, c.tasks_run};
            ring.go_to(call<Kind, S>(shared_launch(), at, ring.place(), command.b, command.c));
          } else {
            Kind::run(ring, context_of<S>(c, command), command.b, command.c);
          }
        });
        mark(c, Moment::kEnd);
        ++c.tasks_run;
      } else {
        if (ptx::thread() < kRanks) wait_for_event(c, command, ptx::thread());
        sync_task();  // passes the acquired order on to the other threads
      }
    });
  }

  static MPKC_INLINE void run_producer(Context& c, RingProducer ring) {
    for (; c.step < c.launch.steps && !ring.stopped(); c.next_step()) {
      for_each_drafter_step(c, [&]<class P>(P, Context& own) MPKC_INLINE_LAMBDA { produce_step<P>(own, ring); });
      produce_step<Program>(c, ring);
    }
    ring.drain();
  }

  template <class P>
  static MPKC_INLINE void produce_step(Context& c, RingProducer& ring) {
    walk_step<P>(c, [&](const Command& command, u32) MPKC_INLINE_LAMBDA {
      if (command.opcode == kRun) {
        P::with_code(command.a, [&]<class Kind, class S>(Kind, S) MPKC_INLINE_LAMBDA {
          Kind::produce(ring, context_of<S>(c, command), command.b, command.c);
        });
      }
      if (command.opcode < kWaitCurrent || command.opcode > kWaitLast) return;
      // If what a task streams depends on other tasks of the step, the producer warp must do its waits too.
      bool streams_inputs = false;
      P::with_stage(command.stage(),
                    [&]<class Kind, class S>(Kind, S) MPKC_INLINE_LAMBDA { streams_inputs = S::kStreamsInputs; });
      if (!streams_inputs) return;
      // The events of a step that never starts never fire.
      ring.wait_for_earlier_steps(c);
      if (ring.stopped()) return;
      for (u32 rank = 0; rank < (is_collective_wait(command) ? kRanks : 1); ++rank) wait_for_event(c, command, rank);
      order_before_copies();
    });
  }

  static MPKC_INLINE void run_operand_producer(Context& c, RingProducer ring) {
    for (u32 tasks = 0; c.step < c.launch.steps && !ring.stopped(); c.next_step()) {
      walk_step<Program>(c, [&](const Command& command, u32) MPKC_INLINE_LAMBDA {
        if (command.opcode != kRun) return;
        Program::with_code(command.a, [&]<class Kind, class S>(Kind, S) MPKC_INLINE_LAMBDA {
          if constexpr (S::kStreamsOperand) {
            ring.wait_for_task(++tasks);
            Kind::produce_operands(ring, context_of<S>(c, command), command.b);
          }
        });
      });
    }
    ring.drain();
  }
};
