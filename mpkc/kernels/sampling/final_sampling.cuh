// Picks the token after a row from the shares' candidates, unless it is known, and hands it to the host.
//
// Every filter keeps the tokens above some logit. A survey finds the count and the mass of those, and if asked the
// winner of their race, and skips the shares that have none. Nothing is sorted, and a peaked distribution costs a few
// shares.
//
// Surveys have barriers, so all warps must take the same path. After a wait has given up, the candidates may change
// while they are read. So every branch of `sample` depends only on what warp 0 has put in shared memory.
#pragma once
#include "commands.cuh"
#include "sampling/vocabulary.cuh"

template <class S>
struct FinalSampling : Task {
  using Shares = Vocabulary<S>;
  static constexpr u32 kPerLane = ceil_div(S::kSms, 32);
  static constexpr u32 kNotFinite = ~0u - 1;  // the result of a row whose logits are not
  static constexpr u32 kAccepts = 1u << 30;   // in a round, beside the token of a row that accepts the next

  struct Scratch {
    u32 top_key;         // the key of the largest logit, or 0 if no token is to be sampled
    u32 best_keys[256];  // the key of each share's largest logit
    Tally all, of_warp[kWarps];
  };
  static_assert(S::kSms <= 256);

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    if (task.rank() > 0) return;
    mark(task, Moment::kInputsReady);
    const Range rows = rows_of<S>(task, first, count);
#pragma unroll 1
    for (u32 row = rows.first; row < rows.end; ++row) {
      const Context c = task.at_row(row);
      if (warp() == 0 || c.sequence().inverse_temperature > 0) c.role == Role::kDraft ? draft(c) : decide(c);
      sync_task();
    }
  }

 private:
  // Part of every share's candidate, spread over the lanes of a warp.
  struct Parts {
    Words<4> of[kPerLane] = {};

    MPKC_INLINE Parts(const Context& c, u32 part) {
#pragma unroll
      for (u32 n = 0; n < kPerLane; ++n) {
        if (share(n) < S::kSms) S::Candidates::fetch(of[n], c, share(n) * Candidate::kWords + part);
      }
    }

    static MPKC_INLINE u32 share(u32 n) { return n * 32 + lane(); }
    MPKC_INLINE Ranked ranked(u32 n) const { return of[n].word[0] ? Ranked{of[n].word[0], of[n].word[1]} : Ranked{}; }

    MPKC_INLINE Ranked first() const {
      Ranked best;
#pragma unroll
      for (u32 n = 0; n < kPerLane; ++n) best.consider(ranked(n));
      return best.first_of_warp();
    }

    // The factor that takes a share's mass from the scale of its own top logit to that of `top`.
    MPKC_INLINE float rescale(u32 n, float top, float inverse_temperature) const {
      return of[n].word[0] ? fn::exp((from_ordered(of[n].word[0]) - top) * inverse_temperature) : 0;
    }
  };

  static MPKC_INLINE void decide(const Context& c) {
    // All loads are issued before the first is used: every SM waits on this path.
    const Sequence& sequence = c.sequence();
    const u32* request = c.launch.request;
    const Parts best(c, Candidate::kBest);
    const bool is_known = c.position() + 1 < sequence.known, has_next_row = c.row_in_span() + 1 < c.span_rows();
    const u32 next = c.token_at(is_known || has_next_row ? c.position() + 1 : sequence.start);
    const u32 first_end_token = lane() < sequence.end_token_count ? request[sequence.end_tokens + lane()] : kNotFinite;
    const bool gave_up = any_sm_gave_up(c.launch);
    const bool asked_to_stop = load_system_word(&c.launch.own.status->stop_requested);

    const Ranked top = best.first();
    const bool finite = from_ordered(top.key) - from_ordered(top.key) == 0, chooses = finite && !is_known;
    u32 token = is_known ? next : top.token;
    if (sequence.inverse_temperature > 0) {
      if (warp() == 0) share_candidates(c, best, chooses && !ptx::warp_max(gave_up) ? top.key : 0);
      sync_task();
      if (scratch<Scratch>().top_key != 0) token = sample(c);
    }
    if (warp() > 0) return;

    bool ends = first_end_token == token;
#pragma unroll 1
    for (u32 n = 32 + lane(); n < sequence.end_token_count; n += 32) ends |= request[sequence.end_tokens + n] == token;
    const bool is_garbage = ptx::warp_max(gave_up), failed = is_garbage || !finite || token >= S::kVocabulary;
    const bool stops = (ptx::warp_max(ends) && !is_known) || failed || asked_to_stop;
    const bool accepts = has_next_row && token == next;
    const Decision decision = stops ? kStops : accepts ? kAcceptsNext : kEndsSpan;
    if (lane() == 0) S::Decisions::template store_words<2>(c, 0, {failed ? 0 : token, decision});

    u32* result = c.launch.results + (c.step * c.launch.outputs + c.row) * c.launch.result_words;
    if (!failed && sequence.logprobs) write_logprobs(c, token, result + 1);
    if (lane() > 0 || is_garbage) return;
    if (sequence.logprobs) ptx::fence_system();
    store_system_word(result, failed ? kNotFinite : token | (accepts && c.is_in_rounds() ? kAccepts : 0));
  }

  // A drafter samples as the model will, with the same noise. Where it has no logits to go by, any token does.
  static MPKC_INLINE void draft(const Context& c) {
    const Parts best(c, Candidate::kBest);
    const Ranked top = best.first();
    u32 logit = top.token;
    if (c.sequence().inverse_temperature > 0) {
      const bool finite = from_ordered(top.key) - from_ordered(top.key) == 0;
      if (warp() == 0) share_candidates(c, best, finite && !ptx::warp_max(any_sm_gave_up(c.launch)) ? top.key : 0);
      sync_task();
      if (scratch<Scratch>().top_key != 0) logit = sample(c);
    }
    if (ptx::thread() > 0) return;
    S::Decisions::template store_words<2>(c, 0, {Shares::token_of(c, smaller(logit, S::kVocabulary - 1)), kEndsSpan});
  }

  static MPKC_INLINE void share_candidates(const Context& c, const Parts& best, u32 top_key) {
    Scratch& shared = scratch<Scratch>();
    const Parts race(c, Candidate::kRace);
    Tally all;
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) {
      const float scale = best.rescale(n, from_ordered(top_key), c.sequence().inverse_temperature);
      all.add({race.ranked(n), race.of[n].word[2], race.of[n][3] * scale});
      shared.best_keys[Parts::share(n)] = best.of[n].word[0];
    }
    all = all.of_warp();
    if (lane() == 0) shared.top_key = top_key, shared.all = all;
  }

  static MPKC_INLINE u32 sample(const Context& c) {
    const Sequence& sequence = c.sequence();
    const u32 top_key = scratch<Scratch>().top_key;
    const float top = from_ordered(top_key);
    Tally kept = scratch<Scratch>().all;

    const float log_min_p = ptx::log2(sequence.min_p) * (1 / kLog2E);
    const u32 min_p_floor = smaller(top_key, ordered(top + ptx::divide(log_min_p, sequence.inverse_temperature)));

    // The likeliest token passes every filter. For any other winner, top-k first bisects for a floor that keeps exactly
    // k tokens, or the fewest above k where some tie. Its last survey is of that floor, for the mass that top-p is a
    // fraction of. Then top-p keeps the winner if the tokens above it have less than p of the mass. Otherwise the race
    // goes on among those. The two share one loop, because each place that calls `survey` adds a second to a build.
    u32 floor = ordered(minus_infinity()), too_high = top_key + 1;
    float mass_limit = sequence.top_p * kept.mass;
    for (bool bisects = sequence.top_k > 0; kept.winner_key < top_key;) {
      const u32 middle = floor + (too_high - floor) / 2;
      if (bisects && middle > floor && shares_reaching(middle) > sequence.top_k) {
        floor = middle;
        continue;
      }
      const bool is_above_floor = !bisects && kept.winner_key >= larger(floor, min_p_floor);
      if (is_above_floor && sequence.top_p == 1) break;
      Tally above;
      if (bisects || is_above_floor) above = survey<false>(c, bisects ? middle : kept.winner_key + 1, top);
      if (bisects) {
        (above.count >= sequence.top_k ? floor : too_high) = middle;
        mass_limit = sequence.top_p * above.mass;
        bisects = above.count != sequence.top_k && too_high - floor > (above.count > sequence.top_k);
        continue;
      }
      if (is_above_floor && above.mass < mass_limit) break;
      floor = is_above_floor ? kept.winner_key + 1 : larger(floor, min_p_floor);
      kept = survey<true>(c, floor, top);
      if (kept.count == 0) break;  // only after a wait has given up
    }
    return kept.winner.token;
  }

  static MPKC_INLINE u32 shares_reaching(u32 floor) {
    u32 shares = 0;
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) shares += scratch<Scratch>().best_keys[Parts::share(n)] >= floor;
    return ptx::warp_sum(shares);
  }

  template <bool kRace>
  static MPKC_INLINE Tally survey(const Context& c, u32 floor, float top) {
    Scratch& shared = scratch<Scratch>();
    Tally mine, total;
#pragma unroll 1
    for (u32 share = warp(); share < S::kSms; share += kWarps) {
      if (shared.best_keys[share] < floor) continue;
      if constexpr (kRace) {
        Shares::race(c, share, from_ordered(floor), top, mine);
      } else {
        Shares::weigh(c, share, from_ordered(floor), top, mine);
      }
    }
    mine = mine.of_warp();
    if (lane() == 0) shared.of_warp[warp()] = mine;
    sync_task();
    for (u32 w = 0; w < kWarps; ++w) total.add(shared.of_warp[w]);
    sync_task();
    return total;
  }

  // The token's log-probability, then the likeliest tokens, each followed by its own.
  static MPKC_INLINE void write_logprobs(const Context& c, u32 token, u32* words) {
    Parts raw(c, Candidate::kRaw);
    Words<1> chosen;
    S::Logits::fetch(chosen, c, token);
    const float top = from_ordered(raw.first().key);
    float mass = 0;
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) mass += raw.of[n][2] * raw.rescale(n, top, 1);
    const float log_mass = ptx::log2(across_warp(mass, [](float a, float b) { return a + b; })) * (1 / kLog2E);
    const auto write = [&](u32 word) {
      if (lane() == 0) store_system_word(words++, word);
    };
    write(ptx::as_bits(S::Logits::value(chosen, 0) - top - log_mass));

#pragma unroll 1
    for (u32 left = c.sequence().logprobs - 1; left > 0; --left) {
      const Ranked likeliest = raw.first();
      write(likeliest.token);
      write(ptx::as_bits(from_ordered(likeliest.key) - top - log_mass));
      const u32 share = likeliest.token / Shares::kShareSize;
      if (share >= S::kSms) return;
      const Ranked next = Shares::next_likeliest(c, share, likeliest);
#pragma unroll
      for (u32 n = 0; n < kPerLane; ++n) {
        if (Parts::share(n) == share) raw.of[n].word[0] = next.key, raw.of[n].word[1] = next.token;
      }
    }
  }
};
