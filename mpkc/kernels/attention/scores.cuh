// Which positions a row sees, and what becomes of their scores. `Window` in mpkc/ir/ops.py is the same rule.
#pragma once
#include "context.cuh"
#include "functions.cuh"

// Bit n of the masks is set if iteration n has no window.
template <u32 kTokens, u64... kExceptions>
struct Window {
  static constexpr bool kExists = kTokens > 0;

  // Larger than any position where there is none.
  static MPKC_INLINE u32 size(const Context& c) {
    u32 mask = 0;
    const bool sees_all = (((c.iteration / 64 == mask++) & bool(kExceptions >> c.iteration % 64 & 1)) || ...);
    return !kExists || sees_all ? 1u << 30 : kTokens;
  }

  static MPKC_INLINE u32 first_visible(const Context& c) {
    return kExists ? larger(c.position() + 1, size(c)) - size(c) : 0;
  }
};

// The soft cap, on a product of query and key that is not yet scaled.
template <class S>
MPKC_INLINE float capped(float product) {
  if constexpr (S::kCap > 0) return S::kCap / S::kScale * fn::tanh(product * (S::kScale / S::kCap));
  return product;
}
