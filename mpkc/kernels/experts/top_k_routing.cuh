// Chooses a row's experts and weighs them. A warp takes a row, and each of its lanes a few of the scores.
#pragma once
#include "commands.cuh"
#include "formula.cuh"

template <class S>
struct TopKRouting : Task {
  static constexpr u32 kPerLane = ceil_div(S::kExperts, 32), kGroupSize = S::kExperts / S::kGroups;

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    const Range rows = rows_of<S>(task, first, count);
#pragma unroll 1
    for (u32 row = rows.first + warp(); row < rows.end; row += kWarps) route(task.at_row(row));
    sync_task();
  }

 private:
  using Keys = u32[kPerLane];  // ranks as `ordered` gives them. No number has the key 0, which is out of the race

  static MPKC_INLINE u32 expert(u32 n) { return n * 32 + lane(); }
  static MPKC_INLINE bool exists(u32 n) { return (n + 1) * 32 <= S::kExperts || expert(n) < S::kExperts; }

  // A formula's values for this lane's experts. The loads start with the object.
  template <class F>
  struct OfLane {
    typename F::Loads loads[kPerLane];

    MPKC_INLINE explicit OfLane(const Context& c) {
#pragma unroll
      for (u32 n = 0; n < kPerLane; ++n) F::prefetch(loads[n], c, vector(n), 0), F::fetch(loads[n], c, vector(n), 0);
    }

    MPKC_INLINE void finish(const Context& c, float (&values)[kPerLane]) {
      poll<kPerLane>([&](u32 n) { F::fetch(loads[n], c, vector(n), 0); },
                     [&](u32 n) { return F::arrived(loads[n], c); });
#pragma unroll
      for (u32 n = 0; n < kPerLane; ++n) values[n] = F::compute(0, loads[n], c, vector(n), 0, 0, nullptr, nullptr);
    }

    static MPKC_INLINE u32 vector(u32 n) { return exists(n) ? expert(n) : 0; }
  };

  static MPKC_INLINE void route(const Context& c) {
    OfLane<typename S::Bias> loading_bias(c);
    OfLane<typename S::Scales> loading_scales(c);
    float scores[kPerLane], bias[kPerLane], scales[kPerLane];
    OfLane<typename S::Scores>(c).finish(c, scores);
    loading_bias.finish(c, bias);
    ptx::sync_warp();
    mark(c, Moment::kInputsReady);

    // NaN ranks first. So the chosen experts exist and differ, whatever the scores are.
    Keys keys;
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) {
      if constexpr (S::kSigmoid) scores[n] = fn::sigmoid(scores[n]);
      keys[n] = exists(n) ? ordered(scores[n] + bias[n]) : 0;
    }
    if constexpr (S::kChosenGroups < S::kGroups) keep_best_groups(keys);
    u32 own = 0;  // the choice with this lane's number
#pragma unroll 1
    for (u32 choice = 0; choice < S::kChoices; ++choice) {
      const u32 best = take_best(keys);
      // Producer warps wait for this word, and the SMs of a few choices already use all the bandwidth.
      if (choice == lane()) own = best, S::Routes::template store<1>(c, lane(), {float(best)});
    }

    loading_scales.finish(c, scales);
    ptx::sync_warp();
    const float weight = weigh(of_expert(scores, own), scores) * of_expert(scales, own);
    if (lane() < S::kChoices) S::Routes::template store<1>(c, S::kChoices + lane(), {weight});
  }

  // The largest of `value(n)` in this lane. A tree keeps the chain of dependent instructions short.
  template <u32 kFirst = 0, u32 kCount = kPerLane, class Value>
  static MPKC_INLINE u32 largest(Value value) {
    if constexpr (kCount == 1) {
      return value(kFirst);
    } else {
      return larger(largest<kFirst, kCount / 2>(value), largest<kFirst + kCount / 2, kCount - kCount / 2>(value));
    }
  }

  // Takes the expert with the largest key out of the race. Among equal keys, that is the lowest.
  static MPKC_INLINE u32 take_best(Keys& keys) {
    const u32 top = ptx::warp_max(largest([&](u32 n) { return keys[n]; }));
    const u32 best = ~ptx::warp_max(largest([&](u32 n) { return keys[n] == top ? ~expert(n) : 0; }));
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) keys[n] = expert(n) == best ? 0 : keys[n];
    return best;
  }

  // Lane g counts the groups that beat group g. The groups' reductions are independent, so they overlap.
  static MPKC_INLINE void keep_best_groups(Keys& keys) {
    Ranked groups[S::kGroups], own;
#pragma unroll
    for (u32 group = 0; group < S::kGroups; ++group) {
      u32 first = 0, second = 0;
#pragma unroll
      for (u32 n = 0; n < kPerLane; ++n) {
        if (n < group * kGroupSize / 32 || n * 32 >= (group + 1) * kGroupSize) continue;
        const u32 key = expert(n) / kGroupSize == group ? keys[n] : 0;
        second = larger(second, smaller(first, key)), first = larger(first, key);
      }
      const u32 top = ptx::warp_max(first), below_top = ptx::warp_max(first == top ? second : first);
      const u32 runner_up = ptx::warp_sum(first == top) > 1 ? top : below_top;
      groups[group] = {ordered(from_ordered(top) + from_ordered(runner_up)), group};
      if (group == lane()) own = groups[group];
    }
    u32 better = 0;
#pragma unroll
    for (u32 group = 0; group < S::kGroups; ++group) better += groups[group].before(own);
    const u32 kept = ptx::warp_sum(better < S::kChosenGroups ? 1u << lane() : 0);
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) keys[n] = kept >> expert(n) / kGroupSize % 32 & 1 ? keys[n] : 0;
  }

  // Each lane gets the value of the expert that it names.
  static MPKC_INLINE float of_expert(const float (&values)[kPerLane], u32 number) {
    float found = 0;
#pragma unroll
    for (u32 n = 0; n < kPerLane; ++n) {
      const float value = ptx::shuffle(values[n], number % 32);
      if (n == number / 32) found = value;
    }
    return found;
  }

  // The weight of this lane's choice, which has the score `own`.
  static MPKC_INLINE float weigh(float own, const float (&scores)[kPerLane]) {
    const bool has_choice = lane() < S::kChoices;
    const auto sum = [](float value) { return across_warp(value, [](float a, float b) { return a + b; }); };
    if constexpr (S::kSigmoid) {
      return S::kRenormalize ? ptx::divide(own, sum(has_choice ? own : 0) + 1e-20f) : own;
    } else if constexpr (S::kRenormalize) {
      const float power = fn::exp(own - from_ordered(ptx::warp_max(has_choice ? ordered(own) : 0)));
      return ptx::divide(power, sum(has_choice ? power : 0));
    } else {
      const float top = from_ordered(ptx::warp_max(largest([&](u32 n) { return ordered(scores[n]); })));
      float total = 0;
#pragma unroll
      for (u32 n = 0; n < kPerLane; ++n) total += exists(n) ? fn::exp(scores[n] - top) : 0;
      return ptx::divide(fn::exp(own - top), sum(total));
    }
  }
};
