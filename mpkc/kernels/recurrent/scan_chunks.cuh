// Takes one head's state through the chunks of one span, by the equations in chunks.cuh, transposed.
//
// A warp has 16 values, and their state stays in its FP32 sums. Sums have the layout of an operand A, so each result
// feeds the next `mma` from registers, and the warps never meet. The ring brings two slots for each chunk.
#pragma once
#include "commands.cuh"
#include "recurrent/chunks.cuh"
#include "recurrent/slots.cuh"

template <class S>
struct ScanChunks : Task {
  using State = RecurrentState<typename S::State>;
  using OfKeyHead = typename Records<S>::OfKeyHead;
  using OfHead = typename Records<S>::OfHead;
  static constexpr u32 kTiles = S::kKeySize / 16;

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 task, u32) {
    for_each_item(c, task, [&](const Chunks& chunks, u32 before, u32 head) MPKC_INLINE_LAMBDA {
#pragma unroll 1
      for (u32 chunk = 0; chunk < chunks.count() && !ring.stopped(); ++chunk) {
        const auto& record = Records<S>::of(c, before + chunk);
        const OfKeyHead& shared = record.key_heads[head / (S::kHeads / S::kKeyHeads)];
        ring.copy(reinterpret_cast<const char*>(&shared), sizeof(OfKeyHead), Reuse::kReadAgain);
        ring.copy(reinterpret_cast<const char*>(record.heads + head), sizeof(OfHead));
      }
    });
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 task, u32) {
    mark(c, Moment::kInputsReady);
    for_each_item(c, task, [&](const Chunks& chunks, u32, u32 head) MPKC_INLINE_LAMBDA {
      const bool has_values = 16 * warp() < S::kValueSize;
      const u32 value = head * S::kValueSize + 16 * warp() + lane() / 4;
      Sums state[kTiles] = {};
      if (const Context first = c.at_row(chunks.first_row(0)); has_values && first.past()) {
        load(state, State::before_span(first) + value * S::kKeySize);
      }
#pragma unroll 1
      for (u32 chunk = 0; chunk < chunks.count(); ++chunk) {
        const Held first = ring.acquire(), second = ring.acquire();
        Sums outputs = {};
        if (has_values) {
          advance(*reinterpret_cast<const OfKeyHead*>(first.data), *reinterpret_cast<const OfHead*>(second.data), state,
                  outputs);
        }
        ring.release(first);
        ring.release(second);
        if (!has_values) continue;
        const u32 start = chunks.first_row(chunk), stop = chunks.first_row(chunk + 1);
#pragma unroll
        for (u32 n = 0; n < 8; ++n) {
          if (const u32 row = start + column_of(n); row < stop) {
            S::Output::template store<1>(c.at_row(row), value + n / 2 % 2 * 8, {outputs[n / 4][n % 4]});
          }
        }
        State::for_each_slot_after_row(c.at_row(stop - 1),
                                       [&](u32* slot) { store(state, slot + value * S::kKeySize); });
      }
    });
    sync_task();
  }

 private:
  // Element n of 16x16 sums is in row lane / 4 + n / 2 % 2 * 8.
  using Sums = float[2][4];

  static MPKC_INLINE u32 column_of(u32 n) { return lane() % 4 * 2 + n % 2 + n / 4 * 8; }

  // Calls `visit(chunks, the chunks of earlier spans, head)`.
  template <class Visit>
  static MPKC_INLINE void for_each_item(const Context& c, u32 task, Visit visit) {
#pragma unroll 1
    for (u32 item = task, span = c.first_prompt(), before = 0; span < c.spans();) {
      if (const Chunks chunks(c, span); item / S::kHeads == span - c.first_prompt()) {
        visit(chunks, before, item % S::kHeads);
        item += S::kTasks;
      } else {
        before += chunks.count(), ++span;
      }
    }
  }

  static MPKC_INLINE void advance(const OfKeyHead& shared, const OfHead& own, Sums (&state)[kTiles], Sums& outputs) {
    u32 operand[4], changes[4];
    Sums by_key = {};
#pragma unroll
    for (u32 tile = 0; tile < kTiles; ++tile) {
      pack(operand, [&](u32 n) { return state[tile][n / 4][n % 4]; });
      if (S::kDeltaRule) multiply(by_key, operand, shared.keys[tile]);
      multiply(outputs, operand, shared.queries[tile]);
    }
    ptx::load_shared(changes, own.values[warp()][lane()]);
    const auto unpacked = [&](u32 n) {
      return ptx::as_float(n % 2 ? changes[n / 2] & 0xffff0000 : changes[n / 2] << 16);
    };
    Sums exact = {};
    if constexpr (S::kDeltaRule) {
      pack(operand, [&](u32 n) { return unpacked(n) - own.from_start[column_of(n)] * by_key[n / 4][n % 4]; });
      multiply(exact, operand, own.t);
      pack(changes, [&](u32 n) { return exact[n / 4][n % 4]; });
    }
#pragma unroll
    for (u32 n = 0; n < 8; ++n) outputs[n / 4][n % 4] *= own.from_start[column_of(n)];
    multiply(outputs, changes, own.p);

    pack(operand,
         [&](u32 n) { return (S::kDeltaRule ? exact[n / 4][n % 4] : unpacked(n)) * own.to_end[column_of(n)]; });
    const float decay = own.from_start[kChunkRows - 1];
#pragma unroll
    for (u32 tile = 0; tile < kTiles; ++tile) {
      u32 keys[4];
      ptx::load_matrices_transposed(keys, row_named(shared.keys[tile]));
#pragma unroll
      for (u32 n = 0; n < 8; ++n) state[tile][n / 4][n % 4] *= decay;
      ptx::mma(state[tile][0], operand, keys[0], keys[2]);
      ptx::mma(state[tile][1], operand, keys[1], keys[3]);
    }
  }

  template <class ElementAt>
  static MPKC_INLINE void pack(u32 (&operand)[4], ElementAt element) {
#pragma unroll
    for (u32 n = 0; n < 4; ++n) operand[n] = ptx::to_bf16x2(element(2 * n), element(2 * n + 1));
  }

  static MPKC_INLINE const u32* row_named(const typename Records<S>::Tile& tile) {
    return tile[lane() / 8] + lane() % 8 * 4;
  }

  // Adds the operand times the transpose of a tile.
  static MPKC_INLINE void multiply(Sums& sums, const u32 (&operand)[4], const typename Records<S>::Tile& tile) {
    u32 blocks[4];
    ptx::load_matrices(blocks, row_named(tile));
    ptx::mma(sums[0], operand, blocks[0], blocks[1]);
    ptx::mma(sums[1], operand, blocks[2], blocks[3]);
  }

  // The place of element n of a tile of the state, from the start of this lane's first value.
  static MPKC_INLINE u32 place_of(u32 tile, u32 n) { return n / 2 % 2 * 8 * S::kKeySize + 16 * tile + column_of(n); }

  static MPKC_INLINE void load(Sums (&state)[kTiles], const u32* from) {
#pragma unroll
    for (u32 n = 0; n < 8 * kTiles; n += 2) {
      Words<2> pair;
      ptx::load_relaxed(pair.word, from + place_of(n / 8, n % 8));
      state[n / 8][n / 4 % 2][n % 4] = pair[0], state[n / 8][n / 4 % 2][n % 4 + 1] = pair[1];
    }
  }

  static MPKC_INLINE void store(const Sums (&state)[kTiles], u32* to) {
#pragma unroll
    for (u32 n = 0; n < 8 * kTiles; n += 2) {
      const float* pair = state[n / 8][n / 4 % 2] + n % 4;
      ptx::store_relaxed<2>(to + place_of(n / 8, n % 8), {ptx::as_bits(pair[0]), ptx::as_bits(pair[1])});
    }
  }
};
