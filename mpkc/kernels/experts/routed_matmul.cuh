// The matmul of one row with a chosen expert. The task takes what the ring brings, so unless the experts have biases,
// only the producer warp needs to know which.
#pragma once
#include "matmul/matmul.cuh"

template <class S>
struct RoutedMatmul : Matmul<S> {
  using Routes = typename S::Routes;
  static constexpr u32 kSectionUnits = S::kSectionOutputs / kTileRows;

  // The task cannot end before this has read the choice, so what orders the task's reads orders this one too.
  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 first, u32 count) {
    const u32 section = first / kSectionUnits;
    ring.wait_for_earlier_steps(c);
    if (ring.stopped()) return;
    const u32 unit = section / S::kChoices * kSectionUnits + first % kSectionUnits;
    Matmul<S>::produce(ring, c, expert_of(c, first) * S::kMatrixUnits + unit, count);
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 first, u32 count) {
    if constexpr (S::kReadsExpertVectors) {
      // The weights come after the choice. Polling sooner, a thousand warps would queue on the word's line in L2.
      ring.wait_for_next();
      Matmul<S>::run(ring, c.of_expert(expert_of(c, first)), first, count);
    } else {
      Matmul<S>::run(ring, c, first, count);
    }
  }

 private:
  static MPKC_INLINE u32 expert_of(const Context& c, u32 unit) {
    Words<1> chosen;
    const auto fetch = [&](u32) { Routes::fetch(chosen, c, unit / kSectionUnits % S::kChoices); };
    fetch(0);
    poll<1>(fetch, [&](u32) { return Routes::arrived(chosen, c); });
    // After a wait has given up, it may be any number.
    return u32(fminf(fmaxf(Routes::value(chosen, 0), 0), S::kExperts - 1));
  }
};
