// Sums up one share of the vocabulary. A warp takes a row.
#pragma once
#include "commands.cuh"
#include "sampling/vocabulary.cuh"

template <class S>
struct PartialSampling : Task {
  using Shares = Vocabulary<S>;

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 share, u32) {
    if (task.rank() > 0) return;
#pragma unroll 1
    for (u32 row = warp(); row < task.rows(); row += kWarps) summarize(task.at_row(row), share);
    sync_task();
  }

 private:
  static MPKC_INLINE void summarize(const Context& c, u32 share) {
    const Sequence& sequence = c.sequence();
    if (sequence.counts && c.step > 0 && lane() == 0) count_new_tokens(c, share);
    ptx::sync_warp();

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
    if (sequence.logprobs || c.launch.logits) describe_raw_logits(c, share);
  }

  // `mpkc_count` has the known tokens. Those that the last step accepted are counted here, by the only SM that
  // writes this share's counts. After the first step a span has one row, so no other warp reads them meanwhile.
  static MPKC_INLINE void count_new_tokens(const Context& c, u32 share) {
    const u32 before = c.entry == Entry::kSingle ? c.past() - 1 : c.table.spans(c.step - 1)[c.span_number()].position;
#pragma unroll 1
    for (u32 at = larger(before + 1, c.sequence().known); at <= c.position(); ++at) {
      const u32 token = at == c.position() ? c.token() : c.token_at(at);
      u32* count = c.launch.request + c.sequence().counts + token;
      if (token / Shares::kShareSize == share) ptx::store_relaxed<1>(count, {load_word(count) + 1});
    }
  }

  static MPKC_INLINE void describe_raw_logits(const Context& c, u32 share) {
    const Ranked best = Shares::next_likeliest(c, share, {~0u, 0});
    float* copy = c.launch.logits + (c.launch.logits ? u64(c.step * c.launch.outputs + c.row) * S::kVocabulary : 0);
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
