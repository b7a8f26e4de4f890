// Causal attention of 128 successive rows of one head, with a running softmax. Each warp has 16 rows, and all warps
// read every piece of the cache that the ring brings.
//
// Positions past a row's own are masked out of its scores. Their values are still multiplied, by zero, so `Append` clears
// those after the last row.
#pragma once
#include "commands.cuh"
#include "functions.cuh"
#include "attention/cache.cuh"
#include "attention/scores.cuh"

template <class S>
struct PrefillAttend : Task {
  using Cache = typename S::Cache;
  static constexpr bool kStreamsInputs = true;

  static constexpr u32 kSize = Cache::kPaddedSize, kChunks = Cache::kPieceChunks;
  static constexpr u32 kParts = kSize > 128 ? 2 : 1, kValueSize = kSize / kParts;
  static constexpr u32 kUnitRows = 16 * kWarps;

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 number, u32) {
    const Unit unit(c, number);
#pragma unroll 1
    for (u32 start = unit.window_start(c); start < unit.positions; start += Cache::kPieceTokens) {
      const char* piece = Cache::chunk(c, unit.head / (S::kHeads / Cache::kHeads), start);
      ring.copy(piece, kChunks * Cache::kChunkBytes, Reuse::kReadAgain);
    }
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 number, u32) {
    const Unit unit(c, number);
    if (unit.positions == 0) return;
    const u32 first_row = unit.first_row + 16 * warp(), first_position = c.at_row(first_row).position();
    Rows rows;
    rows.load_queries(c, first_row, unit.head);
    mark(c, Moment::kInputsReady);
#pragma unroll 1
    for (u32 start = unit.window_start(c); start < unit.positions; start += Cache::kPieceTokens) {
      const Held slot = ring.acquire();
      if (start < first_position + 16 && first_row < c.rows()) {
        rows.absorb(slot.data + Cache::lane_offset(), unit.part, int(first_position - start), S::Window::size(c));
      }
      ring.release(slot);
    }
    rows.store(c, first_row, unit);
    sync_task();
  }

 private:
  struct Unit {
    const u32 part, head, first_row, positions;

    MPKC_INLINE Unit(const Context& c, u32 number)
        : part(number % kParts),
          head(number / kParts % S::kHeads),
          first_row(number / kParts / S::kHeads * kUnitRows),
          positions(first_row < c.rows() ? c.at_row(first_row + kUnitRows - 1).position() + 1 : 0) {}

    // The start of the piece in which the window of its first row begins.
    MPKC_INLINE u32 window_start(const Context& c) const {
      return S::Window::first_visible(c.at_row(first_row)) / Cache::kPieceTokens * Cache::kPieceTokens;
    }
  };

  // A lane has two rows, lane / 4 and 8 after it. Element 2 r + e of a fragment is column lane % 4 * 2 + e of row r.
  struct Rows {
    u32 queries[kSize / 16][4];
    float largest[2] = {no_score(), no_score()};  // in powers of two
    float weight[2] = {};                         // this lane's part of the sum
    float weighted[kValueSize / 8][4] = {};

    // A row may see nothing of the first pieces, and infinity less infinity is NaN.
    static MPKC_INLINE float no_score() { return S::Window::kExists ? -1e30f : minus_infinity(); }

    MPKC_INLINE void load_queries(const Context& c, u32 first_row, u32 head) {
      constexpr int kWidth = Cache::kHeadSize % 2 == 0 ? 2 : 1;
#pragma unroll
      for (u32 n = 0; n < kSize / 4; ++n) {
        const Context row = c.at_row(first_row + lane() / 4 + n % 2 * 8);
        const u32 column = n / 2 * 8 + lane() % 4 * 2;
        Words<kWidth> pair[2 / kWidth] = {};
#pragma unroll
        for (u32 e = 0; e < 2; e += kWidth) {
          if (column + e < Cache::kHeadSize)
            S::Queries::fetch(pair[e / kWidth], row, head * Cache::kHeadSize + column + e);
        }
        queries[n / 4][n % 4] = ptx::to_bf16x2(pair[0][0], pair[1 / kWidth][1]);
      }
    }

    // `visible` is the last position of the piece that the warp's first row may see.
    MPKC_INLINE void absorb(const char* piece, u32 part, int visible, int window) {
      float scores[2 * kChunks][4] = {};
#pragma unroll
      for (u32 k = 0; k < kSize / 16; ++k) {
#pragma unroll
        for (u32 chunk = 0; chunk < kChunks; ++chunk) {
          u32 keys[4];
          ptx::load_matrices(keys, piece + chunk * Cache::kChunkBytes + k * 2 * kBlockBytes);
          ptx::mma(scores[2 * chunk], queries[k], keys[0], keys[1]);
          ptx::mma(scores[2 * chunk + 1], queries[k], keys[2], keys[3]);
        }
      }
#pragma unroll
      for (u32 n = 0; n < 8 * kChunks; ++n) scores[n / 4][n % 4] = capped<S>(scores[n / 4][n % 4]);
      if (visible < int(Cache::kPieceTokens) || (S::Window::kExists && visible + 15 >= window))
        mask(scores, visible, window);
      to_weights(scores, 0);
      to_weights(scores, 1);

#pragma unroll
      for (u32 chunk = 0; chunk < kChunks; ++chunk) {
        u32 weights[4];
#pragma unroll
        for (u32 n = 0; n < 4; ++n) {
          weights[n] = ptx::to_bf16x2(scores[2 * chunk + n / 2][n % 2 * 2], scores[2 * chunk + n / 2][n % 2 * 2 + 1]);
        }
        const char* row =
            piece + chunk * Cache::kChunkBytes + Cache::kChunkBytes / 2 + part * kValueSize / 8 * kBlockBytes;
#pragma unroll
        for (u32 n = 0; n < kValueSize / 16; ++n) {
          u32 values[4];
          ptx::load_matrices_transposed(values, row + n * 2 * kBlockBytes);
          ptx::mma(weighted[2 * n], weights, values[0], values[2]);
          ptx::mma(weighted[2 * n + 1], weights, values[1], values[3]);
        }
      }
    }

    static MPKC_INLINE void mask(float (&scores)[2 * kChunks][4], int visible, int window) {
#pragma unroll
      for (u32 n = 0; n < 8 * kChunks; ++n) {
        const int position = n / 4 * 8 + lane() % 4 * 2 + n % 2, row = lane() / 4 + n / 2 % 2 * 8;
        const bool is_too_old = S::Window::kExists && visible + row - position >= window;
        if (position > visible + row || is_too_old) scores[n / 4][n % 4] = minus_infinity();
      }
    }

    MPKC_INLINE void to_weights(float (&scores)[2 * kChunks][4], u32 r) {
      constexpr float kScale = S::kScale * kLog2E;
      static_assert(kScale > 0);
      float top = minus_infinity();
#pragma unroll
      for (u32 n = 0; n < 4 * kChunks; ++n) top = fmaxf(top, scores[n / 2][2 * r + n % 2]);
      top = fmaxf(top, ptx::shuffle_xor(top, 1));
      top = fmaxf(largest[r], fmaxf(top, ptx::shuffle_xor(top, 2)) * kScale);
      const float decay = ptx::exp2(largest[r] - top);
      largest[r] = top, weight[r] *= decay;
#pragma unroll
      for (u32 n = 0; n < 4 * kChunks; ++n) {
        float& score = scores[n / 2][2 * r + n % 2];
        weight[r] += score = ptx::exp2(fmaf(score, kScale, -top));
      }
#pragma unroll
      for (u32 n = 0; n < kValueSize / 4; ++n) weighted[n / 2][2 * r + n % 2] *= decay;
    }

    MPKC_INLINE void store(const Context& c, u32 first_row, const Unit& unit) const {
#pragma unroll
      for (u32 r = 0; r < 2; ++r) {
        const float pair = weight[r] + ptx::shuffle_xor(weight[r], 1);
        const float inverse = ptx::divide(1, pair + ptx::shuffle_xor(pair, 2));
        const Context row = c.at_row(first_row + lane() / 4 + 8 * r);
        if (row.row >= c.rows()) continue;
#pragma unroll
        for (u32 n = 0; n < kValueSize / 8; ++n) {
          const float values[2] = {weighted[n][2 * r] * inverse, weighted[n][2 * r + 1] * inverse};
          const u32 column = unit.part * kValueSize + n * 8 + lane() % 4 * 2;
          store_within<typename S::Output, Cache::kHeadSize>(row, unit.head * Cache::kHeadSize, column, values);
        }
      }
    }
  };
};
