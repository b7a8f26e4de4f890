// The elementwise functions of the op graph, under the same names. All of them pass NaN on.
// After them come reductions over a warp, and the order of numbers that sampling and routing share.
#pragma once
#include "ptx.cuh"

constexpr float kLog2E = 1.44269504f;
MPKC_INLINE float minus_infinity() { return ptx::as_float(0xff800000); }

namespace fn {

// Subtracts whole turns, with 2 pi in two parts. The library's sinf would need a stack frame for large angles.
MPKC_INLINE float within_one_turn(float angle) {
  const float turns = rintf(angle * 0.159154943f);
  return fmaf(turns, 1.74845560e-7f, fmaf(turns, -6.28318548f, angle));
}

MPKC_INLINE float add(float a, float b) { return a + b; }
MPKC_INLINE float sub(float a, float b) { return a - b; }
MPKC_INLINE float mul(float a, float b) { return a * b; }
MPKC_INLINE float div(float a, float b) { return ptx::divide(a, b); }
MPKC_INLINE float neg(float x) { return -x; }
MPKC_INLINE float exp(float x) { return ptx::exp2(x * kLog2E); }
MPKC_INLINE float log(float x) { return logf(x); }
MPKC_INLINE float rsqrt(float x) { return ptx::rsqrt(x); }
MPKC_INLINE float sin(float x) { return ptx::sin_near_zero(within_one_turn(x)); }
MPKC_INLINE float cos(float x) { return ptx::cos_near_zero(within_one_turn(x)); }
MPKC_INLINE float tanh(float x) { return tanhf(x); }
MPKC_INLINE float erf(float x) { return erff(x); }
MPKC_INLINE float sigmoid(float x) { return div(1, 1 + exp(-x)); }
MPKC_INLINE float relu(float x) { return x < 0 ? 0 : x; }
MPKC_INLINE float floor(float x) { return floorf(x); }
MPKC_INLINE float softplus(float x) { return relu(x) + log1pf(exp(-fabsf(x))); }

MPKC_INLINE float sum(float a, float b) { return a + b; }
MPKC_INLINE float max(float a, float b) { return a < b || b != b ? b : a; }

}  // namespace fn

// Within each run of kLanes. All get the same bits, because each pair of lanes combines the same two numbers.
template <u32 kLanes = 32, class Combine>
MPKC_INLINE float across_warp(float value, Combine combine) {
#pragma unroll
  for (u32 distance = kLanes / 2; distance > 0; distance /= 2)
    value = combine(value, ptx::shuffle_xor(value, distance));
  return value;
}

// Divides numbers below 2^20 in three instructions, where an integer division at run time takes some twenty.
class Divisor {
 public:
  MPKC_INLINE explicit Divisor(u32 value) : inverse_(ptx::divide(1, float(value))) {}
  MPKC_INLINE u32 into(u32 number) const { return u32((float(number) + 0.5f) * inverse_); }

 private:
  float inverse_;
};

MPKC_INLINE u32 shuffle_word(u32 word, u32 lane) { return ptx::as_bits(ptx::shuffle(ptx::as_float(word), lane)); }

// An integer that sorts as the number does, with NaN above everything and both zeros alike.
MPKC_INLINE u32 ordered(float value) {
  const u32 bits = ptx::as_bits(value);
  return value != value ? ~0u : bits >> 31 ? -bits : bits | 1u << 31;
}

MPKC_INLINE float from_ordered(u32 key) { return ptx::as_float(key >> 31 ? key ^ 1u << 31 : -key); }

// A number as `ordered` gives it, with its place, such as a logit and its token. Among equal keys the lowest is first.
struct Ranked {
  u32 key = 0, token = ~0u;

  MPKC_INLINE bool before(Ranked other) const { return key > other.key || (key == other.key && token < other.token); }

  MPKC_INLINE void consider(Ranked other) {
    if (other.before(*this)) *this = other;
  }

  MPKC_INLINE Ranked first_of_warp() const {
    const u32 best = ptx::warp_max(key);
    return {best, ~ptx::warp_max(key == best ? ~token : 0)};
  }
};
