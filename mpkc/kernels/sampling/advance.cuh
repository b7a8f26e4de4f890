// Ends a step on one SM: takes each row's next token, and stops if any row says so.
#pragma once
#include "commands.cuh"
#include "storage.cuh"

template <class S>
struct Advance : Task {
  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32, u32) {
    mark(task, Moment::kInputsReady);
    if (warp() == 0) {
      const Context c = task.at_row(smaller(lane(), task.rows() - 1));
      Words<2> decision;
      S::Decisions::fetch(decision, c, 0);
      // After a wait has given up, the decision may be any older one, or none.
      const bool unsound = abandoned(kOtherSms);
      if (lane() < task.rows()) c.sequence().token = decision.word[0];
      const u32 stopped = ptx::warp_max(decision.word[1] || unsound) ? Control::kStopped : 0;
      if (lane() == 0) ptx::store_shared_release(&control().progress, (c.step + 1) | stopped);
    }
    sync_task();
  }
};
