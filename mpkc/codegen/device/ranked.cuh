// A number with its place, such as a logit and its token, in the form that `ordered` gives.
#pragma once
#include "geometry.cuh"

// Among equal keys the lowest token ranks first.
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
