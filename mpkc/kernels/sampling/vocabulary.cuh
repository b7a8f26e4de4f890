// One warp's look at one share of a row's logits.
//
// Sampling is a race: each token's logit over the temperature gets Gumbel noise that depends only on the seed, the
// position and the token, and the largest wins. The winner among any set of tokens is a fair sample of that set.
#pragma once
#include "formula.cuh"
#include "sampling/counts.cuh"
#include "sampling/masks.cuh"

// What is known of a set of tokens.
struct Tally {
  Ranked winner;       // the best of the race
  u32 winner_key = 0;  // its logit
  float mass = 0;      // in units of the probability of a given top logit
  u32 count = 0;

  MPKC_INLINE void add(const Tally& other) {
    if (other.winner.before(winner)) winner = other.winner, winner_key = other.winner_key;
    mass += other.mass, count += other.count;
  }

  MPKC_INLINE Tally of_warp() const {
    const Ranked first = winner.first_of_warp();
    const float total = across_warp(mass, [](float a, float b) { return a + b; });
    return {first, ptx::warp_max(winner.token == first.token ? winner_key : 0), total, ptx::warp_sum(count)};
  }
};

// The same numbers as `noise` in reference.py.
class Noise {
 public:
  MPKC_INLINE explicit Noise(const Context& c)
      : inner_(mix(c.sequence().seed_low ^ mix(c.chooses_after()))),
        outer_(mix(c.sequence().seed_high + mix(inner_ + c.chooses_after()))) {}

  MPKC_INLINE float of(u32 token) const {
    const float uniform = (float(mix(mix(token ^ inner_) + outer_)) + 0.5f) * 0x1p-32f;
    // Winners have tiny waiting times, where 1 - uniform would have lost most of its digits.
    const float series = uniform * (1 + uniform * (0.5f + uniform * (1.0f / 3 + uniform * 0.25f)));
    return -kLn2 * ptx::log2(uniform < 0.03125f ? series : -kLn2 * ptx::log2(1 - uniform));
  }

 private:
  static constexpr float kLn2 = 0.693147181f;

  static MPKC_INLINE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
  }

  const u32 inner_, outer_;
};

MPKC_INLINE constexpr u32 share_size(u32 vocabulary, u32 sms) { return round_up(ceil_div(vocabulary, sms), 4); }

template <class S>
struct Vocabulary {
  using Logits = typename S::Logits;
  static constexpr u32 kShareSize = share_size(S::kVocabulary, S::kSms);

  // A drafter may have logits for only some of the model's tokens.
  static MPKC_INLINE u32 token_of(const Context& c, u32 logit) {
    if constexpr (S::kTokens > 0) {
      Words<1> offset;
      S::Offsets::fetch(offset, c, smaller(logit, S::kVocabulary - 1));
      return u32(fminf(fmaxf(rintf(float(logit) + offset[0]), 0), S::kTokens - 1));
    }
    return logit;
  }

  // Calls `visit(token, logit, is_real)`, on each lane in rising order of tokens. A short `visit` is worth unrolling.
  // Adjusted logits have had biases, penalties and the mask.
  template <bool kAdjusted, bool kUnrolled, class Visit>
  static MPKC_INLINE void scan(const Context& c, u32 share, Visit visit) {
    constexpr u32 kBatch = smaller(kUnrolled ? 9 : 3, ceil_div(kShareSize, 128));
    const u32 end = smaller((share + 1) * kShareSize, S::kVocabulary), mask = kAdjusted ? mask_of(c) : 0;
#pragma unroll 1
    for (u32 base = share * kShareSize; base < end; base += kBatch * 128) {
      Words<4> logits[kBatch], seen[kBatch] = {};
      u32 allowed[kBatch] = {};
      const auto start = [&](u32 n) { return base + n * 128 + lane() * 4; };
      const auto loaded = [&](u32 n) { return smaller(start(n), (end - 1) / 4 * 4); };
      const auto fetch = [&](u32 n) { Logits::fetch(logits[n], c, loaded(n)); };
      const u32 counts = kAdjusted && S::kTokens == 0 ? c.sequence().counts : 0;
#pragma unroll
      for (u32 n = 0; n < kBatch; ++n) {
        fetch(n);
        if (counts) ptx::load_relaxed(seen[n].word, c.launch.request + counts + loaded(n));
        if (mask) allowed[n] = load_system_word(c.launch.request + mask + loaded(n) / 32);
      }
      poll<kBatch>(fetch, [&](u32 n) {
        Words<4> real = logits[n];
#pragma unroll
        for (u32 e = S::kVocabulary % 4; e % 4 != 0; ++e) real.word[e] = loaded(n) + e < end ? real.word[e] : c.tag;
        return Logits::arrived(real, c);
      });
      ptx::sync_warp();
      // Moving the next words to the front keeps them in registers when the loop is not unrolled.
#pragma unroll(kUnrolled ? kBatch : 1)
      for (u32 n = 0; n < kBatch; ++n) {
        float values[4];
#pragma unroll
        for (u32 e = 0; e < 4; ++e) values[e] = Logits::value(logits[0], e);
        if (counts) adjust(c, start(n), values, seen[0]);
        if (mask) forbid(allowed[0] >> start(n) % 32, values);
#pragma unroll
        for (u32 e = 0; e < 4; ++e) visit(start(n) + e, values[e], start(n) + (S::kVocabulary % 4 ? e : 0) < end);
#pragma unroll
        for (u32 later = 1; later < kBatch; ++later) {
          logits[later - 1] = logits[later], seen[later - 1] = seen[later], allowed[later - 1] = allowed[later];
        }
      }
    }
  }

  // The adjusted logits, for a short `visit`. A prefill that never decodes is not worth the unrolled code.
  template <class Visit>
  static MPKC_INLINE void skim(const Context& c, u32 share, Visit visit) {
    if constexpr (S::kSubset == Subset::kAll || S::kRows > kBatchRows) {
      if (!c.sequence().counts && !has_masks(c)) return scan<false, true>(c, share, visit);
    }
    scan<true, false>(c, share, visit);
  }

  // By the raw logits, the first token that ranks after `after`.
  static MPKC_INLINE Ranked next_likeliest(const Context& c, u32 share, Ranked after) {
    Ranked found;
    scan<false, false>(c, share, [&](u32 token, float logit, bool is_real) {
      if (const Ranked one{ordered(logit), token}; is_real && after.before(one) && one.key > found.key) found = one;
    });
    return found.first_of_warp();
  }

  // Adds the count and the mass of this lane's tokens from `floor` up.
  static MPKC_INLINE void weigh(const Context& c, u32 share, float floor, float top, Tally& total) {
    const float inverse_temperature = c.sequence().inverse_temperature;
    skim(c, share, [&](u32, float logit, bool is_real) {
      const float mass = fn::exp((logit - top) * inverse_temperature);
      if (is_real && logit >= floor) total.mass += mass, ++total.count;
    });
  }

  // Also lets them race.
  static MPKC_INLINE void race(const Context& c, u32 share, float floor, float top, Tally& total) {
    const Noise noise(c);
    const float inverse_temperature = c.sequence().inverse_temperature;
    scan<true, false>(c, share, [&](u32 token, float logit, bool is_real) {
      const bool runs = is_real && logit >= floor;
      const u32 score = ordered(logit * inverse_temperature + noise.of(token_of(c, token)));
      const float mass = fn::exp((logit - top) * inverse_temperature);
      if (runs && score > total.winner.key) total.winner = {score, token}, total.winner_key = ordered(logit);
      if (runs) total.mass += mass, ++total.count;
    });
  }

 private:
  // Finite, so that an end token that comes too early still wins over all that a mask forbids.
  static constexpr float kTooEarly = -1e30f;

  // A sum keeps a NaN, which must fail the row.
  static MPKC_INLINE void forbid(u32 allowed, float (&logits)[4]) {
#pragma unroll
    for (u32 e = 0; e < 4; ++e) logits[e] += allowed >> e & 1 ? 0 : minus_infinity();
  }

  // `seen` has the words of four tokens from `first` on. Their counts lack the drafts, up to the row's own.
  static MPKC_INLINE void adjust(const Context& c, u32 first, float (&logits)[4], Words<4> seen) {
    const Sequence& sequence = c.sequence();
    const bool follows_drafts = c.role == Role::kDraft ? c.drafts_one() : c.row_in_span() > 0;
#pragma unroll 1
    for (u32 at = larger(sequence.known, c.span().position + 1); follows_drafts && at <= c.chooses_after(); ++at) {
#pragma unroll
      for (u32 e = 0; e < 4; ++e) seen.word[e] += c.token_at(at) == first + e;
    }
    const float inverse = ptx::divide(1, sequence.repetition_penalty);
#pragma unroll
    for (u32 e = 0; e < 4; ++e) {
      const u32 in_output = seen.word[e] & kInOutput;
      if (const u32 number = (seen.word[e] & ~kInPrompt) >> kBiasShift) {
        const Bias& bias = biases(c.launch.request, sequence)[number - 1];
        logits[e] += c.chooses_after() + 1 < bias.first_position ? kTooEarly : bias.value;
      }
      if (seen.word[e] & (kInPrompt | kInOutput)) logits[e] *= logits[e] > 0 ? inverse : sequence.repetition_penalty;
      if (in_output) logits[e] -= sequence.presence_penalty + in_output * sequence.frequency_penalty;
    }
  }
};

// What `PartialSampling` tells of a share, as three loads of four words.
struct Candidate {
  static constexpr u32 kWords = 12;
  static constexpr u32 kBest = 0;  // the key and token of the largest adjusted logit
  static constexpr u32 kRace = 4;  // unless greedy: a Tally's winner, its key and the mass
  static constexpr u32 kRaw = 8;   // for log-probabilities: the largest raw logit, its token and the mass
};

// What `FinalSampling` tells `Advance` of a row: a word with the next token, and one of these.
enum Decision : u32 { kEndsSpan, kAcceptsNext, kStops };
