// A short causal convolution. A thread takes a few channels of one row. The inputs before the row's come from the
// earlier rows of its span, and then from the sequence's state, which holds [tap][channel] with the oldest input first.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "recurrent/slots.cuh"

template <class S>
struct Convolve : Task {
  using State = RecurrentState<typename S::State>;

  static constexpr u32 kWidth = S::kWidth, kBlocks = ceil_div(S::kChannels, kThreads* kWidth);

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    Range blocks{first, smaller(first + count, task.rows() * kBlocks)};
    if (task.entry == Entry::kPrefill) {
      const Range rows = rows_of<S>(task, first, count);
      blocks = {rows.first * kBlocks, rows.end * kBlocks};
    }
#pragma unroll 1
    for (u32 n = blocks.first; n < blocks.end; ++n) {
      const u32 channel = (n % kBlocks * kThreads + ptx::thread()) * kWidth;
      if (channel < S::kChannels) convolve(task.at_row(task.entry == Entry::kSingle ? 0 : n / kBlocks), channel);
    }
    mark(task, Moment::kInputsReady);
    sync_task();
  }

 private:
  using F = typename S::Input;
  static constexpr u32 kLast = S::kTaps - 1, kPieces = kWidth / F::kWidth;

  // A thread's channels of one row's input.
  struct Input {
    typename F::Loads pieces[kPieces];

    MPKC_INLINE void start(const Context& c, u32 channel) {
#pragma unroll
      for (u32 n = 0; n < kPieces; ++n) {
        F::prefetch(pieces[n], c, channel / F::kSize, channel % F::kSize + n * F::kWidth);
        fetch(c, channel, n);
      }
    }

    MPKC_INLINE void fetch(const Context& c, u32 channel, u32 n) {
      F::fetch(pieces[n], c, channel / F::kSize, channel % F::kSize + n * F::kWidth);
    }

    MPKC_INLINE void finish(const Context& c, u32 channel, Words<kWidth>& to) {
      poll<kPieces>([&](u32 n) { fetch(c, channel, n); }, [&](u32 n) { return F::arrived(pieces[n], c); });
#pragma unroll
      for (u32 e = 0; e < kWidth; ++e) {
        to.word[e] = ptx::as_bits(F::compute(0, pieces[e / F::kWidth], c, channel / F::kSize, channel % F::kSize + e,
                                             e % F::kWidth, nullptr, nullptr));
      }
    }
  };

  static MPKC_INLINE void convolve(const Context& c, u32 channel) {
    const u32 earlier_rows = c.entry == Entry::kSingle ? 0 : c.row_in_span();
    Words<kWidth> weights[S::kTaps], inputs[S::kTaps] = {};
    Input fed[S::kTaps] = {};
#pragma unroll
    for (u32 n = 0; n < S::kTaps; ++n) S::Weights::fetch(weights[n], c, channel * S::kTaps + n * kWidth);
    const u32* state = earlier_rows < kLast && c.past() ? State::before_span(c) : State::any_slot(c);
#pragma unroll
    for (u32 tap = 0; tap < S::kTaps; ++tap) {
      if (const u32 age = kLast - tap; age <= earlier_rows) {
        fed[tap].start(c.at_row(c.row - age), channel);
      } else if (age <= c.position()) {
        ptx::load_relaxed(inputs[tap].word, state + (tap + earlier_rows) * S::kChannels + channel);
      }
    }
#pragma unroll
    for (u32 tap = 0; tap < S::kTaps; ++tap) {
      if (const u32 age = kLast - tap; age <= earlier_rows)
        fed[tap].finish(c.at_row(c.row - age), channel, inputs[tap]);
    }

    float sums[kWidth] = {};
#pragma unroll
    for (u32 n = 0; n < kWidth * S::kTaps; ++n) {
      sums[n / S::kTaps] += weights[n / kWidth][n % kWidth] * inputs[n % S::kTaps][n / S::kTaps];
    }
    S::Output::store(c, channel, sums);
    State::for_each_slot_after_row(c, [&](u32* slot) {
#pragma unroll
      for (u32 tap = 0; tap < kLast; ++tap) {
        ptx::store_relaxed(slot + tap * S::kChannels + channel, inputs[tap + 1].word);
      }
    });
  }
};
