// Evaluates generated formulas. A formula F provides:
//   kVectors, kSize       its extent; `g` numbers the vectors and `i` the elements of one
//   kWidth                how many neighbouring elements a thread takes at once
//   Loads                 the registers that those elements read
//   prefetch, fetch       fill them: from constants, and from buffers
//   arrived               whether all that was fetched is of this step
//   kPasses, kResultPass  a value that needs a reduction is computed in a later pass than that reduction
//   kTotals, pass_of, is_max   the reductions
//   compute               one element in one pass
#pragma once
#include "functions.cuh"
#include "storage.cuh"
#include "watchdog.cuh"

// Fetches `kCount` things until all have arrived. The checks and the fetches stay apart so that the fetches overlap.
template <u32 kCount, class Fetch, class Arrived>
MPKC_INLINE void poll(Fetch fetch, Arrived arrived) {
  for (u32 polls = 1;; ++polls) {
    bool missing[kCount], any = false;
#pragma unroll
    for (u32 n = 0; n < kCount; ++n) any |= missing[n] = !arrived(n);
    if (!any) return;
#pragma unroll
    for (u32 n = 0; n < kCount; ++n) {
      if (missing[n]) fetch(n);
    }
    if (polls % 64 == 0 && abandoned(kOtherSms)) return;
  }
}

template <class F>
struct Totals {
  static constexpr u32 kCount = larger(F::kTotals, 1);
  using Meeting = float[kCount][kWarps];  // in shared memory: each warp's part

  float of[kCount];

  static MPKC_INLINE float combine(u32 total, float a, float b) { return F::is_max(total) ? fn::max(a, b) : a + b; }

  MPKC_INLINE void collect(u32 total, const Meeting& meeting) {
    of[total] = meeting[total][0];
#pragma unroll
    for (u32 w = 1; w < kWarps; ++w) of[total] = combine(total, of[total], meeting[total][w]);
  }
};

// One element of a formula with vectors of size 1, for one thread. Work between `start` and `finish` hides its loads.
template <class F>
struct Element {
  typename F::Loads loads;

  // Registers that are loaded only under a condition, and not otherwise set, stay taken for the whole kernel.
  MPKC_INLINE Element() {
    if constexpr (!kMovableRegisters) loads = {};
  }

  MPKC_INLINE void start(const Context& c, u32 g) {
    F::prefetch(loads, c, g, 0);
    F::fetch(loads, c, g, 0);
  }

  MPKC_INLINE float finish(const Context& c, u32 g, float* operand_totals = nullptr,
                           const float* accumulators = nullptr) {
    poll<1>([&](u32) { F::fetch(loads, c, g, 0); }, [&](u32) { return F::arrived(loads, c); });
    return F::compute(0, loads, c, g, 0, 0, operand_totals, accumulators);
  }
};

// Evaluates vector `g` with a team of one warp or of all the task's threads, and calls `emit(i, values)`.
// A team of several warps leaves the reductions of the last pass in `meeting`, to be collected after a barrier.
template <class F, u32 kTeam, class Emit>
MPKC_INLINE void sweep(const Context& c, u32 g, typename Totals<F>::Meeting* meeting, Emit emit) {
  constexpr u32 kLoadRegisters = 48;
  constexpr u32 kStride = kTeam * F::kWidth;
  constexpr u32 kRounds = ceil_div(F::kSize, kStride);
  constexpr u32 kBatches = ceil_div(kRounds, larger(1, 4 * kLoadRegisters / sizeof(typename F::Loads)));
  constexpr u32 kBatch = ceil_div(kRounds, kBatches);

  typename F::Loads loads[kBatch];
  Totals<F> totals;
#pragma unroll
  for (u32 total = 0; total < F::kTotals; ++total) totals.of[total] = F::is_max(total) ? minus_infinity() : 0;

#pragma unroll
  for (u32 pass = 0; pass < F::kPasses; ++pass) {
#pragma unroll 1
    for (u32 batch = 0; batch < kBatches; ++batch) {
      const auto index = [&](u32 n) { return (batch * kBatch + n) * kStride + ptx::thread() % kTeam * F::kWidth; };
      const auto exists = [&](u32 n) { return F::kSize % (kBatch * kStride) == 0 || index(n) < F::kSize; };
      if (pass == 0 || kBatches > 1) {
#pragma unroll
        for (u32 n = 0; n < kBatch; ++n) {
          // Loading the last elements again is cheaper than a branch around every load.
          const u32 i = exists(n) ? index(n) : F::kSize - F::kWidth;
          F::prefetch(loads[n], c, g, i);
          F::fetch(loads[n], c, g, i);
        }
        poll<kBatch>([&](u32 n) { F::fetch(loads[n], c, g, index(n)); },
                     [&](u32 n) { return !exists(n) || F::arrived(loads[n], c); });
        ptx::sync_warp();
      }
#pragma unroll
      for (u32 n = 0; n < kBatch; ++n) {
        if (!exists(n)) continue;
        float values[F::kWidth];
#pragma unroll
        for (u32 e = 0; e < F::kWidth; ++e)
          values[e] = F::compute(pass, loads[n], c, g, index(n) + e, e, totals.of, nullptr);
        if (pass == F::kResultPass) emit(index(n), values);
      }
    }

#pragma unroll
    for (u32 total = 0; total < F::kTotals; ++total) {
      if (F::pass_of(total) != pass) continue;
      totals.of[total] =
          across_warp(totals.of[total], [=](float a, float b) { return Totals<F>::combine(total, a, b); });
      if (kTeam > 32 && lane() == 0) (*meeting)[total][warp()] = totals.of[total];
    }
    if (kTeam > 32 && pass + 1 < F::kPasses) {
      sync_task();
#pragma unroll
      for (u32 total = 0; total < F::kTotals; ++total) {
        if (F::pass_of(total) == pass) totals.collect(total, *meeting);
      }
    }
  }
}
