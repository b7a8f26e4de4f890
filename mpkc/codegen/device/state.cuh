// Where a layer has its part of a state. mpkc/ir/state.py has the layout of a pool.
#pragma once
#include "context.cuh"

template <u32 kState, u64 kOffset, u64 kLayerBytes, class InLayers>
struct StatePart {
  static constexpr u64 kUnitBytes = kLayerBytes;

  // The first page or slot of this iteration's layer.
  static MPKC_INLINE char* layer(const Context& c) {
    const Pool& pool = c.launch.pools[kState];
    return pool.address + (kOffset + InLayers::before(c.iteration) * kLayerBytes) * pool.units;
  }

  // From one layer to the next.
  static MPKC_INLINE u64 layer_bytes(const Context& c) { return kLayerBytes * c.launch.pools[kState].units; }

  // The pages or the `Slots` of the row's sequence.
  static MPKC_INLINE const u32* table(const Context& c) { return c.launch.request + c.sequence().tables[kState]; }
};

// A state that is of one kind in the layers `InFirst` of a body, and of another in the rest.
template <class InFirst, class First, class Second>
struct EitherPart {
  static MPKC_INLINE char* layer(const Context& c) {
    return InFirst::has(c.iteration) ? First::layer(c) : Second::layer(c);
  }

  static MPKC_INLINE const u32* table(const Context& c) {
    return InFirst::has(c.iteration) ? First::table(c) : Second::table(c);
  }
};
