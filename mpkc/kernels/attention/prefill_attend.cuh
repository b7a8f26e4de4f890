// Causal attention of many rows, with a running softmax. An item is one head of a block of 128 positions of one span.
// Each warp has 16 of those, and all warps read every piece of the cache that the ring brings.
//
// Neither the queries nor the values of a wide head fit one warp's registers. So a team of four warps has the same 16
// rows, each with a quarter of the columns, and they add up their parts of the scores.
//
// With `wgmma`, four warps multiply together, by a page at a time.
//
// Positions past a row's own are masked out of its scores. Their values are still multiplied, by zero, so `Append`
// clears those after the span. A NaN can then pass back only among the rows that multiply together. Those are aligned
// so as to lie in one page, and a page that other sequences share never depends on a token after it.
#pragma once
#include "commands.cuh"
#include "functions.cuh"
#include "attention/cache.cuh"
#include "attention/scores.cuh"

template <class S>
struct PrefillAttend : Task {
  using Cache = typename S::Cache;

  // The positions that the softmax takes at once, and the rows that multiply together.
  static constexpr u32 kStepTokens = S::kUsesWgmma ? kPageTokens : Cache::kPieceTokens,
                       kGrain = S::kUsesWgmma ? 64 : 16;
  static constexpr u32 kChunks = kStepTokens / kChunkTokens;
  // A page that does not fit one slot takes one for its keys and one for its values.
  static constexpr bool kIsParted = kStepTokens > Cache::kPieceTokens;
  static constexpr u32 kTeam = Cache::kIsWide ? 4 : 1, kParts = Cache::kHeadSize > 128 && kTeam == 1 ? 2 : 1;
  // The columns that one warp takes.
  static constexpr u32 kSize = Cache::kPaddedSize / kTeam, kValueSize = Cache::kPaddedValueSize / kTeam / kParts;
  static constexpr u32 kBlockRows = 16 * kWarps / kTeam;

  using Scores = float[2 * kChunks][4];
  // Pieces take turns between two sets, so that one barrier for each is enough.
  struct TeamScores {
    float of[2][kWarps][8 * kChunks][32];
  };
  using Scratch = char[kTeam > 1 ? sizeof(TeamScores) : 1];

  static MPKC_INLINE void produce(RingProducer& ring, const Context& task, u32 number, u32) {
    for_each_item(task, number, [&](const Context& c, const Item& item) MPKC_INLINE_LAMBDA {
#pragma unroll 1
      for (u32 start = item.window_start(c); start < item.stop && !ring.stopped(); start += kStepTokens) {
        const char* first = Cache::group(c, item.head / (S::kHeads / Cache::kHeads), start);
        if constexpr (kIsParted) {
#pragma unroll 1
          for (u32 offset = 0; offset < Cache::kGroupBytes; offset += Cache::kValuesOffset) {
            ring.gather<kPageTokens / 8, Cache::kValuesOffset>(first + offset, kPageTokens / 8, Cache::kGroupBytes,
                                                               Reuse::kReadAgain);
          }
        } else {
          Piece<Cache>::produce(ring, first, Cache::kPieceChunks, Reuse::kReadAgain);
        }
      }
    });
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& task, u32 number, u32) {
    u32 turn = 0;
    for_each_item(task, number, [&](const Context& c, const Item& item) MPKC_INLINE_LAMBDA {
      const u32 first = item.block + 16 * (warp() / kTeam);
      Rows rows;
      if constexpr (S::kHasSinks) rows.start_from_sink(c, item.head);
      rows.load_queries(c, first, item);
      mark(c, Moment::kInputsReady);
      if constexpr (S::kUsesWgmma) {
        attend_by_pages(ring, c, item, first, rows);
      } else {
#pragma unroll 1
        for (u32 start = item.window_start(c); start < item.stop; start += Cache::kPieceTokens) {
          const Piece<Cache> piece(ring);
          const bool is_seen = start < first + 16 && first < item.stop;
          if (is_seen || kTeam > 1) {
            Scores scores = {};
            rows.multiply(piece, scores);
            if constexpr (kTeam > 1) add_across_team(scores, turn ^= 1);
            if (is_seen) {
              rows.weigh(scores, int(first - start), S::Window::size(c));
              rows.decay();
              rows.add_values(piece, scores, item.first_value());
            }
          }
          piece.release(ring);
        }
      }
      rows.store(c, first, item);
    });
    sync_task();
  }

 private:
  struct Item {
    u32 part, head;
    u32 block;        // the position of the first warp's first row
    u32 start, stop;  // the positions of the block that belong to the span

    MPKC_INLINE u32 first_value() const { return (kTeam > 1 ? warp() % kTeam : part) * kValueSize; }

    // The start of the piece in which the window of its first row begins.
    MPKC_INLINE u32 window_start(const Context& c) const {
      return S::Window::first_visible(c, start) / kStepTokens * kStepTokens;
    }

    // A position outside the span stands for the nearest one inside.
    MPKC_INLINE Context row_at(const Context& c, u32 position) const {
      return c.at_row(c.row + smaller(larger(position, start), stop - 1) - start);
    }
  };

  // Calls `visit` with each of a task's items, at the item's first row. A span's blocks come from the last to the first
  // and the tasks take turns back and forth, which gives all tasks about the same number of pieces.
  template <class Visit>
  static MPKC_INLINE void for_each_item(const Context& c, u32 task, Visit visit) {
    constexpr u32 kBlockItems = S::kHeads * kParts;
    u32 span_number = c.first_prompt(), blocks_before = 0;
#pragma unroll 1
    for (u32 round = 0; span_number < c.spans();) {
      const u32 item = round * S::kTasks + (round % 2 ? S::kTasks - 1 - task : task);
      const Span span = c.table.spans(0)[span_number];
      const u32 end = span.position + span.rows, blocks = ceil_div(span.position % kGrain + span.rows, kBlockRows);
      if (item / kBlockItems >= blocks_before + blocks) {
        blocks_before += blocks, ++span_number;
        continue;
      }
      const u32 block =
          span.position / kGrain * kGrain + (blocks_before + blocks - 1 - item / kBlockItems) * kBlockRows;
      const u32 start = larger(block, span.position);
      visit(c.at_row(span.first_row + start - span.position),
            Item{item % kParts, item / kParts % S::kHeads, block, start, smaller(block + kBlockRows, end)});
      ++round;
    }
  }

  struct Rows;

  // While the softmax works on a page's scores, the tensor cores add the values of the page before it.
  static MPKC_INLINE void attend_by_pages(RingConsumer& ring, const Context& c, const Item& item, u32 first,
                                          Rows& rows) {
    const u32 own_page = first / kPageTokens * kPageTokens;
    u32 start = item.window_start(c);
    if (own_page < item.stop) {
      Scores scores = {};
      u32 weights[kChunks][4];
      Held keys = ring.acquire(), values;
      const auto weigh = [&]() MPKC_INLINE_LAMBDA {
        ptx::pin<kPageTokens>(scores[0]);
        if (kIsParted) ring.release(keys);
        rows.weigh(scores, int(first - start), S::Window::size(c));
        ptx::pin<kPageTokens>(scores[0]);
        // These waits also keep ptxas from moving the softmax behind the wait for the values.
        values = kIsParted ? ring.acquire() : keys;
        if ((start += kPageTokens) <= own_page) keys = ring.acquire();
      };
      const auto prepare_next = [&]() MPKC_INLINE_LAMBDA {
        ptx::pin<kValueSize>(rows.weighted[0]);
        rows.decay();
#pragma unroll
        for (u32 chunk = 0; chunk < kChunks; ++chunk) pack(weights[chunk], scores, chunk);
        // ptxas may take a register for free once a `wgmma` has read it, although the next turn reads it again. It
        // gets this right for values that every turn makes anew.
#pragma unroll
        for (u32 n = 0; n < kSize / 4; ++n) rows.queries[n / 4][n % 4] ^= c.unknown_zero();
        ptx::pin<kValueSize>(rows.weighted[0]);
      };
      start_scores(scores, rows, keys);
      ptx::wait_for_wide_mmas<0>();
      weigh(), prepare_next();
#pragma unroll 1
      while (start <= own_page) {
        const Held earlier = values;
        start_scores(scores, rows, keys);
        start_values(rows, weights, earlier);
        ptx::wait_for_wide_mmas<1>();
        weigh();
        ptx::wait_for_wide_mmas<0>();
        ring.release(earlier);
        prepare_next();
      }
      start_values(rows, weights, values);
      ptx::wait_for_wide_mmas<0>();
      ptx::pin<kValueSize>(rows.weighted[0]);
      ring.release(values);
    }
#pragma unroll 1
    for (; start < item.stop; start += kPageTokens) {
      ring.release(ring.acquire());
      if (kIsParted) ring.release(ring.acquire());
    }
  }

  // From one group of 8 positions to the next, in a slot.
  static constexpr u32 kGroupStride = kIsParted ? Cache::kValuesOffset : Cache::kGroupBytes;

  static MPKC_INLINE void start_scores(Scores& scores, const Rows& rows, Held slot) {
    ptx::begin_wide_mmas();
#pragma unroll
    for (u32 k = 0; k < kSize / 16; ++k) {
      const ptx::SharedMatrix keys{slot.data, kBlockBytes, kGroupStride, 2 * k * kBlockBytes};
      k == 0 ? ptx::wide_mma<kPageTokens, ptx::Wide::kSet>(scores[0], rows.queries[k], keys)
             : ptx::wide_mma<kPageTokens>(scores[0], rows.queries[k], keys);
    }
    ptx::commit_wide_mmas();
  }

  static MPKC_INLINE void start_values(Rows& rows, const u32 (&weights)[kChunks][4], Held slot) {
    ptx::begin_wide_mmas();
#pragma unroll
    for (u32 chunk = 0; chunk < kChunks; ++chunk) {
      const u32 offset = 2 * chunk * kGroupStride + (kIsParted ? 0 : Cache::kValuesOffset);
      ptx::wide_mma<kValueSize, ptx::Wide::kAddTransposed>(rows.weighted[0], weights[chunk],
                                                           {slot.data, kGroupStride, kBlockBytes, offset});
    }
    ptx::commit_wide_mmas();
  }

  // One chunk's weights as operand A.
  static MPKC_INLINE void pack(u32 (&weights)[4], const Scores& scores, u32 chunk) {
#pragma unroll
    for (u32 n = 0; n < 4; ++n) {
      weights[n] = ptx::to_bf16x2(scores[2 * chunk + n / 2][n % 2 * 2], scores[2 * chunk + n / 2][n % 2 * 2 + 1]);
    }
  }

  static MPKC_INLINE u32 first_key() { return warp() % kTeam * kSize; }

  // Each warp adds in the same order, so all get the same bits.
  static MPKC_INLINE void add_across_team(Scores& scores, u32 turn) {
    auto& parts = scratch<TeamScores>().of[turn];
#pragma unroll
    for (u32 n = 0; n < 8 * kChunks; ++n) parts[warp()][n][lane()] = scores[n / 4][n % 4];
    sync_task();
#pragma unroll
    for (u32 n = 0; n < 8 * kChunks; ++n) {
      float& sum = scores[n / 4][n % 4] = 0;
#pragma unroll
      for (u32 member = 0; member < kTeam; ++member) sum += parts[warp() / kTeam * kTeam + member][n][lane()];
    }
  }

  // A lane has two rows, lane / 4 and 8 after it. Element 2 r + e of a fragment is column lane % 4 * 2 + e of row r.
  struct Rows {
    u32 queries[kSize / 16][4];
    float largest[2] = {no_score(), no_score()};  // in powers of two
    float weight[2] = {};                         // this lane's part of the sum
    float weighted[kValueSize / 8][4] = {};
    float decays[2];  // what `weigh` leaves for `decay`

    // A row may see nothing of the first pieces, and infinity less infinity is NaN.
    static MPKC_INLINE float no_score() { return S::Window::kExists ? -1e30f : minus_infinity(); }

    // A sink is a score with no value.
    MPKC_INLINE void start_from_sink(const Context& c, u32 head) {
      Words<1> sink;
      S::Sinks::fetch(sink, c, head);
      largest[0] = largest[1] = fmaxf(sink[0] * kLog2E, no_score()), weight[0] = weight[1] = lane() % 4 == 0;
    }

    MPKC_INLINE void load_queries(const Context& c, u32 first, const Item& item) {
      constexpr int kWidth = Cache::kHeadSize % 2 == 0 ? 2 : 1;
#pragma unroll
      for (u32 n = 0; n < kSize / 4; ++n) {
        const Context row = item.row_at(c, first + lane() / 4 + n % 2 * 8);
        const u32 column = first_key() + n / 2 * 8 + lane() % 4 * 2;
        Words<kWidth> pair[2 / kWidth] = {};
#pragma unroll
        for (u32 e = 0; e < 2; e += kWidth) {
          if (column + e < Cache::kHeadSize)
            S::Queries::fetch(pair[e / kWidth], row, item.head * Cache::kHeadSize + column + e);
        }
        queries[n / 4][n % 4] = ptx::to_bf16x2(pair[0][0], pair[1 / kWidth][1]);
      }
    }

    MPKC_INLINE void multiply(const Piece<Cache>& piece, Scores& scores) const {
      typename Cache::Vectors chunks[kChunks];
#pragma unroll
      for (u32 chunk = 0; chunk < kChunks; ++chunk) chunks[chunk] = piece.keys(chunk);
#pragma unroll
      for (u32 k = 0; k < kSize / 16; ++k) {
#pragma unroll
        for (u32 chunk = 0; chunk < kChunks; ++chunk) {
          u32 keys[4];
          chunks[chunk].template load<false>(keys, first_key() / 16 + k);
          ptx::mma(scores[2 * chunk], queries[k], keys[0], keys[1]);
          ptx::mma(scores[2 * chunk + 1], queries[k], keys[2], keys[3]);
        }
      }
    }

    // `visible` is the last position of the piece that the warp's first row may see.
    MPKC_INLINE void weigh(Scores& scores, int visible, int window) {
#pragma unroll
      for (u32 n = 0; n < 8 * kChunks; ++n) scores[n / 4][n % 4] = capped<S>(scores[n / 4][n % 4]);
      if (visible < int(kStepTokens) || (S::Window::kExists && visible + 15 >= window)) mask(scores, visible, window);
      to_weights(scores, 0);
      to_weights(scores, 1);
    }

    MPKC_INLINE void decay() {
#pragma unroll
      for (u32 n = 0; n < kValueSize / 2; ++n) weighted[n / 4][n % 4] *= decays[n / 2 % 2];
    }

    MPKC_INLINE void add_values(const Piece<Cache>& piece, const Scores& scores, u32 first_value) {
#pragma unroll
      for (u32 chunk = 0; chunk < kChunks; ++chunk) {
        u32 weights[4];
        pack(weights, scores, chunk);
        const auto all_values = piece.values(chunk);
#pragma unroll
        for (u32 n = 0; n < kValueSize / 16; ++n) {
          u32 values[4];
          all_values.template load<true>(values, first_value / 16 + n);
          ptx::mma(weighted[2 * n], weights, values[0], values[2]);
          ptx::mma(weighted[2 * n + 1], weights, values[1], values[3]);
        }
      }
    }

    static MPKC_INLINE void mask(Scores& scores, int visible, int window) {
#pragma unroll
      for (u32 n = 0; n < 8 * kChunks; ++n) {
        const int position = n / 4 * 8 + lane() % 4 * 2 + n % 2, row = lane() / 4 + n / 2 % 2 * 8;
        const bool is_too_old = S::Window::kExists && visible + row - position >= window;
        if (position > visible + row || is_too_old) scores[n / 4][n % 4] = minus_infinity();
      }
    }

    MPKC_INLINE void to_weights(Scores& scores, u32 r) {
      constexpr float kScale = S::kScale * kLog2E;
      static_assert(kScale > 0);
      float top = minus_infinity();
#pragma unroll
      for (u32 n = 0; n < 4 * kChunks; ++n) top = fmaxf(top, scores[n / 2][2 * r + n % 2]);
      top = fmaxf(top, ptx::shuffle_xor(top, 1));
      top = fmaxf(largest[r], fmaxf(top, ptx::shuffle_xor(top, 2)) * kScale);
      decays[r] = ptx::exp2(largest[r] - top);
      largest[r] = top, weight[r] *= decays[r];
#pragma unroll
      for (u32 n = 0; n < 4 * kChunks; ++n) {
        float& score = scores[n / 2][2 * r + n % 2];
        weight[r] += score = ptx::exp2(fmaf(score, kScale, -top));
      }
    }

    MPKC_INLINE void store(const Context& c, u32 first, const Item& item) const {
#pragma unroll
      for (u32 r = 0; r < 2; ++r) {
        const float pair = weight[r] + ptx::shuffle_xor(weight[r], 1);
        const float inverse = ptx::divide(1, pair + ptx::shuffle_xor(pair, 2));
        const u32 position = first + lane() / 4 + 8 * r;
        const Context row = item.row_at(c, position);
        // Neighbouring lanes trade pairs, so that a store fills whole sectors.
        const bool is_odd = lane() % 2;
#pragma unroll
        for (u32 n = 0; n < kValueSize / 8; n += 2) {
          float values[4];
#pragma unroll
          for (u32 e = 0; e < 2; ++e) {
            const float early = weighted[n][2 * r + e] * inverse, late = weighted[n + 1][2 * r + e] * inverse;
            const float traded = ptx::shuffle_xor(is_odd ? early : late, 1);
            values[e] = is_odd ? traded : early, values[2 + e] = is_odd ? late : traded;
          }
          if (position < item.start || position >= item.stop) continue;
          const u32 column = item.first_value() + (n + is_odd) * 8 + lane() % 4 / 2 * 4;
          store_within<typename S::Output, Cache::kValueSize>(row, item.head * Cache::kValueSize, column, values);
        }
      }
    }
  };
};
