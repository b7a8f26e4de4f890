// One warp's share of attention: a running softmax over chunks of 16 positions, for up to 8 query heads.
//
// Scores are queries x keys, which leaves a head's weights in the very registers that values^T x weights wants.
#pragma once
#include "functions.cuh"
#include "attention/cache.cuh"
#include "attention/scores.cuh"

// Queries x keys for one chunk. `queries` is 8 rows of BF16 in blocks.
struct Products {
  float chains[2][2][4] = {};  // two for each half, to shorten them

  MPKC_INLINE void add(const u32* queries, const u32 (&keys)[4], u32 step) {
    const u32 q[4] = {queries[step * 64 + lane()], 0, queries[step * 64 + 32 + lane()], 0};
    ptx::mma(chains[0][step % 2], q, keys[0], keys[1]);
    ptx::mma(chains[1][step % 2], q, keys[2], keys[3]);
  }

  MPKC_INLINE float of(u32 half, u32 element) const { return chains[half][0][element] + chains[half][1][element]; }
};

// The whole keys of a chunk and `kValueSize` columns of its values. The keys of a wide head don't fit the registers, so
// they are multiplied as they are loaded.
template <u32 kKeySize, u32 kValueSize>
struct Chunk {
  static constexpr bool kHoldsKeys = kKeySize <= 256;

  u32 keys[kHoldsKeys ? kKeySize / 16 : 1][4], values[kValueSize / 16][4];
  Products early_products;
  u32 tokens;  // how many positions are real; the others may hold anything, NaN included

  template <class Vectors>
  MPKC_INLINE void load(Vectors all_keys, Vectors all_values, u32 first_value, const u32* queries, u32 real_tokens) {
    if constexpr (!kHoldsKeys) early_products = {};
#pragma unroll
    for (u32 n = 0; n < kKeySize / 16; ++n) {
      all_keys.template load<false>(keys[kHoldsKeys ? n : 0], n);
      if constexpr (!kHoldsKeys) early_products.add(queries, keys[0], n);
    }
#pragma unroll
    for (u32 n = 0; n < kValueSize / 16; ++n) all_values.template load<true>(values[n], first_value / 16 + n);
    tokens = real_tokens;
    if (tokens < kChunkTokens) clear_unreal_values();
  }

  MPKC_INLINE Products products(const u32* queries) const {
    if constexpr (!kHoldsKeys) return early_products;
    Products sums;
#pragma unroll
    for (u32 n = 0; kHoldsKeys && n < kKeySize / 16; ++n) sums.add(queries, keys[n], n);
    return sums;
  }

  // From 16 whole keys and as many whole values, one after the other.
  MPKC_INLINE void load_rows(const char* first_key, const char* first_value, u32 real_tokens) {
    load_skewed<false>(keys, first_key);
    load_skewed<true>(values, first_value);
    tokens = real_tokens;
    if (tokens < kChunkTokens) clear_unreal_values();
  }

  MPKC_INLINE bool is_real(u32 half, u32 element) const { return half * 8 + lane() % 4 * 2 + element < tokens; }

 private:
  // The same columns of eight rows would all lie in the same banks. So each pair of rows takes its blocks of 8 columns
  // in an order of its own. A lane gets rows of only one pair, and puts its registers back in order.
  template <bool kTransposed, u32 kSteps>
  static MPKC_INLINE void load_skewed(u32 (&to)[kSteps][4], const char* first) {
    constexpr u32 kMask = kSteps % 2 ? 1 : 3;
    const char* row = first + (lane() % 8 + lane() / 16 * 8) * (2 * kKeySize);
    const u32 named = lane() % 8 / 2 & kMask, held = (kTransposed ? lane() % 4 : lane() / 8) & kMask;
#pragma unroll
    for (u32 n = 0; n < kSteps; ++n) {
      const char* block = row + 16 * ((2 * n + lane() / 8 % 2) ^ named);
      kTransposed ? ptx::load_matrices_transposed(to[n], block) : ptx::load_matrices(to[n], block);
    }
#pragma unroll
    for (u32 n = 0; n < 2 * kSteps; ++n) swap_if(held & 1, to[n / 2][n % 2 * 2], to[n / 2][n % 2 * 2 + 1]);
    if constexpr (kMask == 3) {
#pragma unroll
      for (u32 n = 0; n < 2 * kSteps; ++n) swap_if(held & 2, to[n / 4 * 2][n % 4], to[n / 4 * 2 + 1][n % 4]);
    }
  }

  static MPKC_INLINE void swap_if(bool swaps, u32& a, u32& b) {
    const u32 first = swaps ? b : a;
    b = swaps ? a : b, a = first;
  }

  MPKC_INLINE void clear_unreal_values() {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const u32 mask = is_real(half, 1) ? ~0u : is_real(half, 0) ? 0xffffu : 0;
#pragma unroll
      for (u32 n = 0; n < kValueSize / 16; ++n) values[n][2 * half] &= mask, values[n][2 * half + 1] &= mask;
    }
  }
};

template <u32 kKeySize, u32 kValueSize>
struct RunningSoftmax {
  float largest = minus_infinity();  // the top score of head lane / 4, in powers of two
  float weight = 0;                  // this lane's part of that head's sum
  // [n][2 a + b] is column 16 n + 8 a + lane / 4 of head lane % 4 * 2 + b.
  float weighted[kValueSize / 16][4] = {};

  // A sink is a score with no value.
  MPKC_INLINE void start_from(float sink) { largest = sink * kLog2E, weight = lane() % 4 == 0; }

  // Rows of `queries` without a head give results that nobody reads.
  // The chunk's first `hidden` tokens lie before the window, and at least one real token does not.
  template <class S>
  MPKC_INLINE void absorb(const Chunk<kKeySize, kValueSize>& chunk, const u32* queries, u32 hidden) {
    const Products products = chunk.products(queries);
    float scores[4], top = largest;
#pragma unroll
    for (u32 n = 0; n < 4; ++n) {
      const float product = products.of(n / 2, n % 2);
      const bool is_seen =
          chunk.is_real(n / 2, n % 2) && !(S::Window::kExists && n / 2 * 8 + lane() % 4 * 2 + n % 2 < hidden);
      scores[n] = is_seen ? capped<S>(product) * (S::kScale * kLog2E) : minus_infinity();
      top = fmaxf(top, scores[n]);
    }
    top = fmaxf(top, ptx::shuffle_xor(top, 1));
    top = fmaxf(top, ptx::shuffle_xor(top, 2));

    const float decay = ptx::exp2(largest - top);
    largest = top;
#pragma unroll
    for (u32 n = 0; n < 4; ++n) scores[n] = ptx::exp2(scores[n] - top);
    weight = weight * decay + ((scores[0] + scores[1]) + (scores[2] + scores[3]));

    const float decays[2] = {ptx::shuffle(decay, lane() % 4 * 8), ptx::shuffle(decay, lane() % 4 * 8 + 4)};
    const u32 early = ptx::to_bf16x2(scores[0], scores[1]), late = ptx::to_bf16x2(scores[2], scores[3]);
#pragma unroll
    for (u32 n = 0; n < kValueSize / 16; ++n) {
#pragma unroll
      for (u32 e = 0; e < 4; ++e) weighted[n][e] *= decays[e % 2];
      ptx::mma(weighted[n], chunk.values[n], early, late);
    }
  }

  MPKC_INLINE float whole_weight() const {
    const float pair = weight + ptx::shuffle_xor(weight, 1);
    return pair + ptx::shuffle_xor(pair, 2);
  }
};
