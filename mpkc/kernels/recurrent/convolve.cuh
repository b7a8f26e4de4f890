// A short causal convolution. A thread takes one channel of one row. The inputs before the row's come from the earlier
// rows of its span, and then from the sequence's state, which holds [tap][channel] with the oldest input first.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "recurrent/slots.cuh"

template <class S>
struct Convolve : Task {
  using State = RecurrentState<typename S::State>;

  static MPKC_INLINE void run(RingConsumer&, const Context& task, u32 first, u32 count) {
    const bool by_row = task.entry == Entry::kPrefill;
    const u32 rows = by_row ? smaller(first + count, task.rows()) : task.rows();
    const u32 channels = by_row ? S::kChannels : smaller((first + count) * kThreads, S::kChannels);
#pragma unroll 1
    for (u32 row = by_row ? first : 0; row < rows; ++row) {
#pragma unroll 1
      for (u32 channel = (by_row ? 0 : first * kThreads) + ptx::thread(); channel < channels; channel += kThreads) {
        convolve(task.at_row(row), channel);
      }
    }
    mark(task, Moment::kInputsReady);
    sync_task();
  }

 private:
  static MPKC_INLINE void convolve(const Context& c, u32 channel) {
    constexpr u32 kLast = S::kTaps - 1;
    const u32* state = State::before_span(c) + channel;
    Words<1> weights[S::kTaps], inputs[S::kTaps] = {};
#pragma unroll
    for (u32 tap = 0; tap < S::kTaps; ++tap) {
      S::Weights::fetch(weights[tap], c, channel * S::kTaps + tap);
      if (const u32 age = kLast - tap; age <= c.row_in_span()) {
        S::Input::fetch(inputs[tap], c.at_row(c.row - age), channel);
      } else if (age <= c.position()) {
        ptx::load_relaxed(inputs[tap].word, state + (tap + c.row_in_span()) * S::kChannels);
      }
    }
    // Only a step of one row has tags.
    poll<1>([&](u32) { S::Input::fetch(inputs[kLast], c, channel); },
            [&](u32) { return S::Input::arrived(inputs[kLast], c); });
    inputs[kLast].word[0] = ptx::as_bits(S::Input::value(inputs[kLast], 0));

    float sum = 0;
#pragma unroll
    for (u32 tap = 0; tap < S::kTaps; ++tap) sum += weights[tap][0] * inputs[tap][0];
    S::Output::template store<1>(c, channel, {sum});
    State::for_each_slot_after_row(c, [&](u32* slot) {
#pragma unroll
      for (u32 tap = 0; tap < kLast; ++tap)
        ptx::store_relaxed(slot + tap * S::kChannels + channel, inputs[tap + 1].word);
    });
  }
};
