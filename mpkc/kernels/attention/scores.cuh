// Which positions a row sees, and what becomes of their scores. `Window` in mpkc/ir/ops.py is the same rule.
#pragma once
#include "context.cuh"
#include "functions.cuh"

// The iterations in `Exceptions` have no window.
template <u32 kTokens, class Exceptions>
struct Window {
  static constexpr bool kExists = kTokens > 0;

  // Where there is no window, it is larger than any position.
  static MPKC_INLINE u32 size(const Context& c) {
    return !kExists || Exceptions::has(c.iteration) ? 1u << 30 : kTokens;
  }

  static MPKC_INLINE u32 first_visible(const Context& c, u32 position) {
    return kExists ? larger(position + 1, size(c)) - size(c) : 0;
  }

  // The first position that the row takes from the cache. Those from `past` on are rows of its span.
  static MPKC_INLINE u32 first_cached(const Context& c) {
    return kExists ? smaller(first_visible(c, c.position()), c.past()) : 0;
  }
};

// The soft cap, on a product of query and key that is not yet scaled.
template <class S>
MPKC_INLINE float capped(float product) {
  if constexpr (S::kCap > 0) return S::kCap / S::kScale * fn::tanh(product * (S::kScale / S::kCap));
  return product;
}
