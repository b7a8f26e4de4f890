// epilogue(matrix @ operand) for up to 16 rows. Two tiles are the M of an `mma` and 8 rows its N, so up to 8 rows
// take half the work.
//
// The operand is too large for shared memory and cannot be fetched ahead of the task, so it stays out of the ring. In
// each turn, warp w takes strip w of 8 and reads the same columns of the operand from L2. A batch of tiles goes by turn
// by turn, which uses each of those reads for all of its tiles. A slot of codes holds one turn of several tiles.
#pragma once
#include "commands.cuh"
#include "format.cuh"
#include "formula.cuh"

template <class S>
struct BatchMatmul : Task {
  using Epilogue = typename S::Epilogue;
  using Operand = typename S::Operand;
  using Strip = typename S::Encoding;

  static constexpr u32 kTileStrips = ceil_div(S::kColumns, kStripColumns), kTileTurns = ceil_div(kTileStrips, kWarps);
  static constexpr u32 kBatchTiles = S::kTiles, kBatchUnits = kBatchTiles / S::kWays;

  static_assert(kBatchTiles % 2 == 0);

  struct Scratch {
    alignas(8) float sums[kWarps][kBatchTiles][kBatchRows * kTileRows];
  };

  static MPKC_INLINE void produce(RingProducer& ring, const Context& c, u32 first, u32 count) {
    const u32 end = (first + count) * S::kWays;
#pragma unroll 1
    for (u32 batch = first * S::kWays; batch < end && !ring.stopped(); batch += kBatchTiles) {
      const u32 batch_end = smaller(batch + kBatchTiles, end);
#pragma unroll 1
      for (u32 strip = 0; strip < kTileStrips; strip += kWarps) {
#pragma unroll 1
        for (u32 tile = batch; tile < batch_end; tile += Strip::kSlotTurns) {
          const char* from = S::Matrix::at(c) + (u64(tile) * kTileStrips + strip) * Strip::kStripBytes;
          ring.gather<Strip::kSlotTurns, kWarps * Strip::kStripBytes>(
              from, Strip::kHasCodes ? smaller(Strip::kSlotTurns, batch_end - tile) : 1,
              kTileStrips * Strip::kStripBytes, Reuse::kReadOnce,
              smaller(kWarps, kTileStrips - strip) * Strip::kStripBytes);
        }
      }
    }
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& c, u32 first, u32 count) {
    const u32 head = S::kHeads > 1 ? first * kTileRows / (Epilogue::kVectors / S::kHeads) : 0;
    multiply(ring, StepRows{c, head * kTileStrips * kStripColumns}, first, count);
  }

 protected:
  static constexpr u32 kNoRow = ~0u;

  // What the 16 rows stand for. `find(m)` gives a key, or kNoRow, and the rest is known from that.
  struct StepRows {
    static constexpr bool kIsAligned = true;  // whether every vector starts at a multiple of 32 columns

    const Context& c;
    const u32 column;

    MPKC_INLINE u32 find(u32 m) const { return m < c.rows() ? m : kNoRow; }
    MPKC_INLINE bool has_second_half() const { return c.rows() > 8; }
    MPKC_INLINE Context context(u32 key) const { return c.at_row(key); }
    MPKC_INLINE u32 first_column(u32) const { return column; }
    MPKC_INLINE u32 output(u32, u32 of_matrix) const { return of_matrix; }
  };

  template <class Rows>
  static MPKC_INLINE void multiply(RingConsumer& ring, const Rows& rows, u32 first, u32 count) {
    u32 output_keys[kPairs];
#pragma unroll
    for (u32 n = 0; n < kPairs; ++n) output_keys[n] = Pair::row(n) < kBatchRows ? rows.find(Pair::row(n)) : kNoRow;
    Columns<Rows> columns(rows);
#pragma unroll 1
    for (u32 done = 0; done < count; done += kBatchUnits) {
      const u32 units = smaller(kBatchUnits, count - done);
      Pair pairs[kPairs];
      const auto for_each_pair = [&](auto visit) MPKC_INLINE_LAMBDA {
#pragma unroll
        for (u32 n = 0; n < kPairs; ++n) {
          const u32 key = ptx::opaque(output_keys[n]);
          if (key == kNoRow || Pair::unit(n) >= units) continue;
          // The addresses are worked out anew each time, as no registers are left to hold them.
          const u32 of_matrix = ptx::opaque((first + done + Pair::unit(n)) * kTileRows + ptx::thread() % 4 * 2);
          visit(n, rows.context(key), rows.output(key, of_matrix));
        }
      };
      for_each_pair([&](u32 n, const Context& c, u32 g) MPKC_INLINE_LAMBDA { pairs[n].start(c, g); });
      Sums sums = {};
#pragma unroll 1
      for (u32 turn = 0; turn < kTileTurns; ++turn) {
        if (kTileTurns > 1 || done == 0) columns.take(turn, turn + 1 == kTileTurns && done + units == count);
        if (turn + done == 0) mark(rows.c, Moment::kInputsReady);
#pragma unroll
        for (u32 tile = 0; tile < kBatchTiles; tile += kTilesAtOnce) {
          if (tile >= units * S::kWays) break;
          multiply_tiles(ring, columns, turn, sums, tile, tile + 1 == units * S::kWays);
        }
      }
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        if (!columns.has(half)) break;
#pragma unroll
        for (u32 n = 0; n < 2 * kBatchTiles; ++n) {
          const u32 row = 8 * half + lane() % 4 * 2 + n % 2;
          scratch<Scratch>().sums[warp()][n / 2][row * kTileRows + lane() / 4] = sums[half][n / 4][n % 4];
        }
      }
      sync_task();
      for_each_pair([&](u32 n, const Context& c, u32 g) MPKC_INLINE_LAMBDA { pairs[n].finish(c, g, n); });
      sync_task();
    }
  }

 private:
  using Sums = float[2][kBatchTiles / 2][4];  // for each half of the rows and each pair of tiles

  static constexpr u32 kRowsPolledWhole = 4, kTilesAtOnce = larger(Strip::kSlotTurns, 2);
  static constexpr u32 kPairs = ceil_div(kBatchRows * kBatchUnits * kTileRows / 2, kThreads);

  // A warp's strips of the operand, turn by turn. A lane has parts of the rows lane / 4 and 8 after it.
  template <class Rows>
  class Columns {
   public:
    u32 fragments[2][16] = {};  // for each half of the rows: operand B of a turn's eight mmas

    MPKC_INLINE explicit Columns(const Rows& rows) : has_second_half_(rows.has_second_half()) {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        // A row that is not there reads the first. Its sums are dropped, and no load needs a predicate.
        const u32 own = rows.find(ptx::opaque(lane() / 4) + 8 * half), key = own == kNoRow ? rows.find(0) : own;
        rows_[half] = Operand::row(rows.context(key));
        first_columns_[half] = rows.first_column(key);
#pragma unroll
        for (u32& word : next_[half]) word = Operand::kMinusZeros;
      }
      if (Operand::kIsTagged && rows.c.rows() > kRowsPolledWhole) await_sample();
      fetch(0);
    }

    MPKC_INLINE bool has(u32 half) const { return half == 0 || has_second_half_; }

    // Takes a turn's words once they have arrived, and starts on those of the turn after it.
    MPKC_INLINE void take(u32 turn, bool is_last) {
      // As `poll`, but the compiler must not peel off the first look, which would take a third set of registers.
      for (u32 polls = ptx::opaque(0);;) {
        if (Operand::kIsTagged && polls > 0) fetch(turn);
        polls = ptx::opaque(polls + 1);
        if (has_arrived(turn) || (polls % 64 == 0 && abandoned(kOtherSms))) break;
      }
      ptx::sync_warp();
#pragma unroll
      for (u32 n = 0; n < 32; ++n) fragments[n / 16][n % 16] = next_[n / 16][n % 16];
      if (kTileTurns > 1 && !is_last) fetch(turn + 1 < kTileTurns ? turn + 1 : 0);
    }

   private:
    static MPKC_INLINE u32 start_of(u32 turn) { return (turn * kWarps + ptx::opaque(warp())) * kStripColumns; }

    MPKC_INLINE void fetch(u32 turn) {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        if (!has(half)) break;
        const u32 start = start_of(turn), column = first_columns_[half] + start + lane() % 4 * 2;
#pragma unroll
        for (u32 block = 0; block < 16; block += Rows::kIsAligned ? 4 : 1) {
          if (S::kColumns % (kWarps * kStripColumns) && start + 8 * block >= S::kColumns) break;
          if constexpr (Rows::kIsAligned) {
            Words<4> four;
            ptx::load_relaxed(four.word, rows_[half] + Operand::word_of(column) + Operand::word_of(8 * block));
#pragma unroll
            for (u32 n = 0; n < 4; ++n) next_[half][block + n] = four.word[n];
          } else {
            next_[half][block] = load_word(rows_[half] + Operand::word_of(column + 8 * block));
          }
        }
      }
    }

    // Nobody writes the columns after the last, so they become zeros that have arrived.
    MPKC_INLINE bool has_arrived(u32 turn) {
      const u32 start = start_of(turn);
      if (S::kColumns % (kWarps * kStripColumns) && start >= S::kColumns) return true;
      if (S::kColumns % kStripColumns && start + kStripColumns > S::kColumns) {
#pragma unroll
        for (u32 n = 0; n < 32; ++n) {
          const u32 column = n / 2 * 8 + (S::kColumns % 8 ? lane() % 4 * 2 : 0), end = S::kColumns % kStripColumns;
          const u32 kept = column + 1 < end ? ~0u : column < end ? 0xffff : 0;
          next_[n % 2][n / 2] = (next_[n % 2][n / 2] & kept) | (Operand::kMinusZeros & ~kept);
        }
      }
      return Operand::arrived(next_[0]) && (!has(1) || Operand::arrived(next_[1]));
    }

    // If all SMs polled all of a large operand, they would crowd out those that still have to write it.
    MPKC_INLINE void await_sample() const {
      if (const u32 column = start_of(0) + lane() * 4; column + 1 < S::kColumns) {
        u32 word[1] = {};
        poll<1>([&](u32) { ptx::load_relaxed(word, rows_[0] + Operand::word_of(first_columns_[0] + column)); },
                [&](u32) { return Operand::arrived(word); });
      }
      ptx::sync_warp();
    }

    const bool has_second_half_;
    const u32* rows_[2];
    u32 first_columns_[2];
    u32 next_[2][16];  // the lane's two columns of each block of a strip
  };

  // One slot of codes or two of BF16. A slot that is not full leaves stale bytes in its last tiles, and a last tile of
  // BF16 is its own partner. Those are multiplied too, and then dropped.
  template <class Operands>
  static MPKC_INLINE void multiply_tiles(RingConsumer& ring, const Operands& columns, u32 turn, Sums& sums,
                                         u32 first_tile, bool is_last_tile) {
    constexpr u32 kTilePairs = smaller(kTilesAtOnce, kBatchTiles) / 2, kTileBytes = kWarps * Strip::kStripBytes;
    const bool takes_two = Strip::kSlotTurns == 1 && !is_last_tile;
    const Held first = ring.acquire(), second = takes_two ? ring.acquire() : first;
    StripPair<Strip> pairs[kTilePairs];
#pragma unroll
    for (u32 n = 0; n < kTilePairs; ++n) {
      pairs[n] = {first.data, 2 * n * kWarps + warp(),
                  int(Strip::kSlotTurns == 1 ? second.data - first.data : kTileBytes)};
    }
    ring.release(first);
    if (takes_two) ring.release(second);
    if (kTileStrips % kWarps && turn * kWarps + warp() >= kTileStrips) return;
#pragma unroll
    for (u32 n = 0; n < kTilePairs; ++n) {
      if (first_tile + 2 * n >= kBatchTiles) break;
      const TilePair weights = pairs[n].decode();
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        if (!columns.has(half)) break;
        const u32(&operand)[16] = columns.fragments[half];
        float (&even)[4] = sums[half][first_tile / 2 + n], odd[4] = {};  // two chains
#pragma unroll
        for (u32 k = 0; k < 8; ++k) ptx::mma(k % 2 ? odd : even, weights.of[k], operand[2 * k], operand[2 * k + 1]);
#pragma unroll
        for (u32 e = 0; e < 4; ++e) even[e] += odd[e];
      }
    }
  }

  // Two neighbouring outputs of one row. A thread's first pair is of the first rows, so few rows need no other.
  struct Pair {
    Element<Epilogue> elements[2];

    static MPKC_INLINE u32 unit(u32 n) { return (n * kThreads + ptx::opaque(ptx::thread())) / 4 % kBatchUnits; }
    static MPKC_INLINE u32 row(u32 n) { return (n * kThreads + ptx::opaque(ptx::thread())) / 4 / kBatchUnits; }
    static MPKC_INLINE u32 real(u32 g) {
      return Epilogue::kVectors % kTileRows ? smaller(g, Epilogue::kVectors - 1) : g;
    }

    MPKC_INLINE void start(const Context& c, u32 g) {
      elements[0].start(c, real(g)), elements[1].start(c, real(g + 1));
    }

    MPKC_INLINE void finish(const Context& c, u32 g, u32 n) {
      float accumulators[2][S::kWays] = {}, values[2];
#pragma unroll
      for (u32 part = 0; part < S::kWays * kWarps; ++part) {
        const float* sums = scratch<Scratch>().sums[part % kWarps][unit(n) * S::kWays + part / kWarps];
#pragma unroll
        for (u32 e = 0; e < 2; ++e)
          accumulators[e][part / kWarps] += sums[row(n) * kTileRows + ptx::thread() % 4 * 2 + e];
      }
#pragma unroll
      for (u32 e = 0; e < 2; ++e) values[e] = elements[e].finish(c, real(g + e), nullptr, accumulators[e]);
      store_within<typename S::Output, Epilogue::kVectors>(c, 0, g, values);
    }
  };
};
