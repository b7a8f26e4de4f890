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
#include "operands.cuh"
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

// Evaluates one vector with a team of one warp or of all the task's threads. Work between `start` and `finish` hides
// the loads, if they all fit the registers.
template <class F, u32 kTeam>
class Sweep {
  static constexpr u32 kLoadRegisters = 48;
  static constexpr u32 kStride = kTeam * F::kWidth;
  static constexpr u32 kRounds = ceil_div(F::kSize, kStride);
  static constexpr u32 kBatches = ceil_div(kRounds, larger(1, 4 * kLoadRegisters / sizeof(typename F::Loads)));
  static constexpr u32 kBatch = ceil_div(kRounds, kBatches);

 public:
  // How many of these can be under way at once.
  static constexpr u32 kMostAtOnce = kBatches > 1 ? 1 : larger(1, 4 * 80 / (kBatch * sizeof(typename F::Loads)));

  MPKC_INLINE void start(const Context& c, u32 g) {
    if constexpr (kBatches == 1) load(c, g, 0);
  }

  // Calls `emit(i, values)`. A team of several warps leaves the reductions of the last pass in `meeting`, to be
  // collected after a barrier.
  template <class Emit>
  MPKC_INLINE void finish(const Context& c, u32 g, typename Totals<F>::Meeting* meeting, Emit emit) {
    Totals<F> totals;
#pragma unroll
    for (u32 total = 0; total < F::kTotals; ++total) totals.of[total] = F::is_max(total) ? minus_infinity() : 0;

#pragma unroll
    for (u32 pass = 0; pass < F::kPasses; ++pass) {
#pragma unroll 1
      for (u32 batch = 0; batch < kBatches; ++batch) {
        if (kBatches > 1) load(c, g, batch);
        if (pass == 0 || kBatches > 1) {
          poll<kBatch>([&](u32 n) { F::fetch(loads_[n], c, g, index(batch, n)); },
                       [&](u32 n) { return !exists(batch, n) || F::arrived(loads_[n], c); });
          ptx::sync_warp();
        }
#pragma unroll
        for (u32 n = 0; n < kBatch; ++n) {
          if (!exists(batch, n)) continue;
          float values[F::kWidth];
#pragma unroll
          for (u32 e = 0; e < F::kWidth; ++e)
            values[e] = F::compute(pass, loads_[n], c, g, index(batch, n) + e, e, totals.of, nullptr);
          if (pass == F::kResultPass) emit(index(batch, n), values);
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

 private:
  static MPKC_INLINE u32 index(u32 batch, u32 n) {
    return (batch * kBatch + n) * kStride + ptx::thread() % kTeam * F::kWidth;
  }
  static MPKC_INLINE bool exists(u32 batch, u32 n) {
    return F::kSize % (kBatch * kStride) == 0 || index(batch, n) < F::kSize;
  }

  MPKC_INLINE void load(const Context& c, u32 g, u32 batch) {
#pragma unroll
    for (u32 n = 0; n < kBatch; ++n) {
      // Loading the last elements again is cheaper than a branch around every load.
      const u32 i = exists(batch, n) ? index(batch, n) : F::kSize - F::kWidth;
      F::prefetch(loads_[n], c, g, i);
      F::fetch(loads_[n], c, g, i);
    }
  }

  typename F::Loads loads_[kBatch];
};

template <class F, u32 kTeam, class Emit>
MPKC_INLINE void sweep(const Context& c, u32 g, typename Totals<F>::Meeting* meeting, Emit emit) {
  Sweep<F, kTeam> own;
  own.start(c, g);
  own.finish(c, g, meeting, emit);
}

// Shares a range of vectors, numbered through all rows, among the teams, and calls `finish(sweep, context, g)` for
// each. A team keeps up to kWanted of them under way.
template <class F, u32 kTeam, u32 kWanted, class Finish>
MPKC_INLINE void sweep_each(const Context& c, Range vectors, Finish finish) {
  constexpr u32 kTeams = kThreads / kTeam, kAtOnce = smaller(kWanted, Sweep<F, kTeam>::kMostAtOnce);
  const auto row_of = [&](u32 n) { return c.at_row(c.entry == Entry::kSingle ? 0 : n / F::kVectors); };
  const auto vector_of = [&](u32 n) { return c.entry == Entry::kSingle ? n : n % F::kVectors; };
  const u32 own = vectors.first + ptx::thread() / kTeam;
  if constexpr (kAtOnce == 1) {
#pragma unroll 1
    for (u32 n = own; n < vectors.end; n += kTeams) {
      Sweep<F, kTeam> sweep;
      sweep.start(row_of(n), vector_of(n));
      finish(sweep, row_of(n), vector_of(n));
    }
  } else {
    constexpr u32 kRound = kAtOnce * kTeams;
    Sweep<F, kTeam> sweeps[kAtOnce] = {};
#pragma unroll 1
    for (u32 first = own; first < vectors.end + kRound; first += kRound) {
#pragma unroll
      for (u32 k = 0; k < kAtOnce; ++k) {
        const u32 next = first + k * kTeams, n = next - kRound;
        if (first > own && n < vectors.end) finish(sweeps[k], row_of(n), vector_of(n));
        if (next < vectors.end) sweeps[k].start(row_of(next), vector_of(next));
      }
    }
  }
}
