// Chooses a row's experts and weighs them. A warp takes a row, and each of its lanes a few of the scores.
#pragma once
#include "commands.cuh"
#include "formula.cuh"

template <class S>
struct TopKRouting : Task {
  using Scores = typename S::Scores;
  static constexpr u32 kPerLane = ceil_div(S::kExperts, 32);

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
#pragma unroll 1
    for (u32 row = first + warp(); row < smaller(first + count, task.rows()); row += kWarps) choose(task.at_row(row));
    sync_task();
  }

 private:
  static MPKC_INLINE u32 expert(u32 n) { return n * 32 + lane(); }

  static MPKC_INLINE void choose(const Context& c) {
    Words<1> scores[kPerLane];
    const auto fetch = [&](u32 n) { Scores::fetch(scores[n], c, smaller(expert(n), S::kExperts - 1)); };
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) fetch(n);
    poll<kPerLane>(fetch, [&](u32 n) { return Scores::arrived(scores[n], c); });
    ptx::sync_warp();
    mark(c, Moment::kInputsReady);

    // No number has the key 0, and NaN ranks first. So the experts exist and differ, whatever the scores are.
    u32 keys[kPerLane];
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) keys[n] = expert(n) < S::kExperts ? ordered(Scores::value(scores[n], 0)) : 0;
    Ranked own;  // the choice with this lane's number
    float top = 0;
#pragma unroll 1
    for (u32 choice = 0; choice < S::kChoices; ++choice) {
      Ranked best;
#pragma unroll
      for (u32 n = 0; n < kPerLane; ++n) best.consider({keys[n], expert(n)});
      best = best.first_of_warp();
      if (choice == 0) top = from_ordered(best.key);
      if (choice == lane()) own = best;
#pragma unroll
      for (u32 n = 0; n < kPerLane; ++n) keys[n] = expert(n) == best.token ? 0 : keys[n];
    }

    const float weight = lane() < S::kChoices ? fn::exp(from_ordered(own.key) - top) : 0;
    float total = weight;
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) total += !S::kRenormalize && keys[n] ? fn::exp(from_ordered(keys[n]) - top) : 0;
    total = across_warp(total, [](float a, float b) { return a + b; });
    if (lane() >= S::kChoices) return;
    S::Routes::template store<1>(c, lane(), {float(own.token)});
    S::Routes::template store<1>(c, S::kChoices + lane(), {ptx::divide(weight, total)});
  }
};
