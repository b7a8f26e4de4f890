// Sums up one share of the vocabulary. A warp takes a row.
#pragma once
#include "commands.cuh"
#include "sampling/vocabulary.cuh"

template <class S>
struct PartialSampling : Task {
  using Shares = Vocabulary<S>;

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 share, u32) {
    if (task.rank() > 0) return;
    wait_for_masks(task);
    ptx::sync_warp();
#pragma unroll 1
    for (u32 row = warp(); row < task.rows(); row += kWarps) summarize(task.at_row(row), share);
    sync_task();
  }

 private:
  static MPKC_INLINE void summarize(const Context& c, u32 share) {
    const Sequence& sequence = c.sequence();
    Ranked best;
    Shares::skim(c, share, [&](u32 token, float logit, bool is_real) {
      if (is_real && ordered(logit) > best.key) best = {ordered(logit), token};
    });
    mark(c, Moment::kInputsReady);
    best = best.first_of_warp();
    publish(c, share, Candidate::kBest, {best.key, best.token});

    if (sequence.inverse_temperature > 0) {
      Tally tally;
      Shares::race(c, share, minus_infinity(), reference(best), tally);
      tally = tally.of_warp();
      publish(c, share, Candidate::kRace,
              {tally.winner.key, tally.winner.token, tally.winner_key, ptx::as_bits(tally.mass)});
    }
    if ((sequence.logprobs && c.role == Role::kModel) || wanted_logits(c)) describe_raw_logits(c, share);
  }

  static MPKC_INLINE float* wanted_logits(const Context& c) {
    return c.role == Role::kDraft ? c.launch.draft_logits : c.launch.logits;
  }

  static MPKC_INLINE void describe_raw_logits(const Context& c, u32 share) {
    const Ranked best = Shares::next_likeliest(c, share, {~0u, 0});
    const u32 row = c.step * (c.role == Role::kDraft ? c.rows() : c.launch.outputs) + c.row;
    float* copy = wanted_logits(c) + (wanted_logits(c) ? u64(row) * S::kVocabulary : 0);
    float mass = 0;
    Shares::template scan<false, false>(c, share, [&](u32 token, float logit, bool is_real) {
      if (!is_real) return;
      mass += fn::exp(logit - reference(best));
      if (copy) copy[token] = logit;
    });
    mass = across_warp(mass, [](float a, float b) { return a + b; });
    publish(c, share, Candidate::kRaw, {best.key, best.token, ptx::as_bits(mass)});
  }

  // The logit whose probability is the unit of a share's mass. It is finite, so that a share whose logits are all
  // minus infinity has the mass 0 and not NaN.
  static MPKC_INLINE float reference(Ranked best) { return fmaxf(from_ordered(best.key), -0x1.fffffep127f); }

  static MPKC_INLINE void publish(const Context& c, u32 share, u32 part, const u32 (&words)[4]) {
    if (lane() == 0) ptx::store_relaxed(S::Candidates::at(c, share * Candidate::kWords + part), words);
  }
};
