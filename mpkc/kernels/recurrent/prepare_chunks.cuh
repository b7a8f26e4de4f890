// Writes the records of chunks.cuh. A warp takes one chunk for one key head, and then each head that shares those keys.
//
// Element n of a lane's 16x16 sums is in row lane / 4 + n / 2 % 2 * 8 and column lane % 4 * 2 + n % 2 + n / 4 * 8.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "recurrent/chunks.cuh"

template <class S>
struct PrepareChunks : Task {
  static constexpr u32 kGroup = S::kHeads / S::kKeyHeads;

  // Neighbouring items go to different SMs, so that a short prompt reaches many.
  static MPKC_INLINE void run(RingConsumer&, const Context& c, u32 task, u32) {
    mark(c, Moment::kInputsReady);
#pragma unroll 1
    for (u32 item = warp() * S::kTasks + task, span = c.first_prompt(), before = 0; span < c.spans();) {
      const Chunks chunks(c, span);
      if (const u32 chunk = item / S::kKeyHeads - before; chunk < chunks.count()) {
        const u32 first = chunks.first_row(chunk);
        prepare({c.at_row(first), chunks.first_row(chunk + 1) - first}, Records<S>::of(c, before + chunk),
                item % S::kKeyHeads);
        item += kWarps * S::kTasks;
      } else {
        before += chunks.count(), ++span;
      }
    }
    sync_task();
  }

 private:
  struct Rows {
    Context first;
    u32 count;

    // A row past the last repeats it.
    MPKC_INLINE Context at(u32 row) const { return first.at_row(first.row + smaller(row, count - 1)); }
  };

  using Sums = float[2][4];
  using OfHead = typename Records<S>::OfHead;

  static MPKC_INLINE u32 row_of(u32 n) { return lane() / 4 + n / 2 % 2 * 8; }
  static MPKC_INLINE u32 column_of(u32 n) { return lane() % 4 * 2 + n % 2 + n / 4 * 8; }

  static MPKC_INLINE void prepare(const Rows& rows, typename Records<S>::OfChunk& record, u32 key_head) {
    Sums key_by_key = {}, query_by_key = {};
#pragma unroll 1
    for (u32 tile = 0; tile < S::kKeySize / 16; ++tile) {
      Words<2> loaded[2][4];
#pragma unroll
      for (u32 n = 0; n < 4; ++n) {
        const u32 index = key_head * S::kKeySize + 16 * tile + column_of(2 * n);
        S::Keys::fetch(loaded[0][n], rows.at(row_of(2 * n)), index);
        S::Queries::fetch(loaded[1][n], rows.at(row_of(2 * n)), index);
      }
      u32 keys[4], queries[4];
#pragma unroll
      for (u32 n = 0; n < 4; ++n) {
        auto& to = record.key_heads[key_head];
        to.keys[tile][n % 2 * 2 + n / 2][lane()] = keys[n] = ptx::to_bf16x2(loaded[0][n][0], loaded[0][n][1]);
        to.queries[tile][n % 2 * 2 + n / 2][lane()] = queries[n] = ptx::to_bf16x2(loaded[1][n][0], loaded[1][n][1]);
      }
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        if (S::kDeltaRule) ptx::mma(key_by_key[half], keys, keys[half], keys[2 + half]);
        ptx::mma(query_by_key[half], queries, keys[half], keys[2 + half]);
      }
    }
#pragma unroll 1
    for (u32 head = key_head * kGroup; head < (key_head + 1) * kGroup; ++head) {
      const float rate = weigh(rows, record.heads[head], head, key_by_key, query_by_key);
      copy_values(rows, record.heads[head], head, rate);
    }
  }

  // Writes all but the values. Gives the rate of the row lane % 16.
  static MPKC_INLINE float weigh(const Rows& rows, OfHead& to, u32 head, const Sums& key_by_key,
                                 const Sums& query_by_key) {
    const u32 own = lane() % kChunkRows;
    Element<typename S::LogDecays> log_decay;
    Element<typename S::Rates> rates;
    log_decay.start(rows.at(own), head), rates.start(rows.at(own), head);
    // A stronger decay leaves nothing either, and would cost the differences of the sums their digits.
    float sum = own < rows.count ? fn::max(log_decay.finish(rows.at(own), head), -64) : 0;
    const float rate = own < rows.count ? rates.finish(rows.at(own), head) : 0;
#pragma unroll
    for (u32 distance = 1; distance < kChunkRows; distance *= 2) {
      const float earlier = ptx::shuffle(sum, (lane() - distance) % kChunkRows);
      if (own >= distance) sum += earlier;
    }
    const float last = ptx::shuffle(sum, kChunkRows - 1);
    if (lane() < kChunkRows) to.from_start[own] = fn::exp(sum), to.to_end[own] = fn::exp(last - sum);

    float below[8], p[8];
#pragma unroll
    for (u32 n = 0; n < 8; ++n) {
      const float decay = fn::exp(ptx::shuffle(sum, row_of(n)) - ptx::shuffle(sum, column_of(n)));
      p[n] = column_of(n) <= row_of(n) ? decay * query_by_key[n / 4][n % 4] : 0;
      below[n] = decay * key_by_key[n / 4][n % 4];
    }
#pragma unroll
    for (u32 n = 0; n < 4; ++n) to.p[n % 2 * 2 + n / 2][lane()] = ptx::to_bf16x2(p[2 * n], p[2 * n + 1]);
    if constexpr (S::kDeltaRule) solve(below, rate, reinterpret_cast<u16*>(to.t));
    return rate;
  }

  // Forward substitution in FP32, with a lane for each column of T. Powers of the matrix would suit the tensor cores,
  // but cancel badly where keys repeat.
  static MPKC_INLINE void solve(const float (&below)[8], float rate, u16* t) {
    float column[kChunkRows];
#pragma unroll
    for (u32 row = 0; row < kChunkRows; ++row) {
      float rest = lane() == row;
#pragma unroll
      for (u32 s = 0; s < row; ++s) {
        rest -= ptx::shuffle(below[s / 8 * 4 + row / 8 * 2 + s % 2], row % 8 * 4 + s % 8 / 2) * column[s];
      }
      column[row] = rest * ptx::shuffle(rate, row);
      if (lane() < kChunkRows) store_bf16<1>(t + row / 8 * 128 + blocked(row % 8, lane()), {column[row]});
    }
  }

  // Vᵀ has a row for each value, and a column for each position.
  static MPKC_INLINE void copy_values(const Rows& rows, OfHead& to, u32 head, float rate) {
#pragma unroll 1
    for (u32 tile = 0; tile < S::kValueSize / 16; ++tile) {
      const u32 first = head * S::kValueSize + 16 * tile;
      Element<typename S::Values> elements[8];
#pragma unroll
      for (u32 n = 0; n < 8; ++n) elements[n].start(rows.at(column_of(n)), first + row_of(n));
      float values[8];
#pragma unroll
      for (u32 n = 0; n < 8; ++n) {
        values[n] = elements[n].finish(rows.at(column_of(n)), first + row_of(n));
        if (!S::kDeltaRule) values[n] *= ptx::shuffle(rate, column_of(n));
      }
#pragma unroll
      for (u32 n = 0; n < 4; ++n) to.values[tile][lane()][n] = ptx::to_bf16x2(values[2 * n], values[2 * n + 1]);
    }
  }
};
