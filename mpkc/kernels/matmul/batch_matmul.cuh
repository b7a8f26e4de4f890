// epilogue(matrix @ operand) for up to 16 rows, which are the M of an `mma`.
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
              from, Strip::kHasCodes ? smaller(Strip::kSlotTurns, batch_end - tile) : 1, kTileStrips * Strip::kStripBytes,
              Reuse::kReadOnce, smaller(kWarps, kTileStrips - strip) * Strip::kStripBytes);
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

  // What the M of the `mma` stands for. `find(m)` gives a key, or kNoRow, and the rest is known from that.
  struct StepRows {
    static constexpr bool kIsAligned = true;  // whether every vector starts at a multiple of 32 columns

    const Context& c;
    const u32 column;

    MPKC_INLINE u32 find(u32 m) const { return m < c.rows() ? m : kNoRow; }
    MPKC_INLINE Context context(u32 key) const { return c.at_row(key); }
    MPKC_INLINE u32 first_column(u32) const { return column; }
    MPKC_INLINE u32 output(u32, u32 of_matrix) const { return of_matrix; }
  };

  template <class Rows>
  static MPKC_INLINE void multiply(RingConsumer& ring, const Rows& rows, u32 first, u32 count) {
    Columns<Rows> columns(rows, ceil_div(count, kBatchUnits) * kTileTurns);
    u32 output_keys[kPairs];
#pragma unroll
    for (u32 n = 0; n < kPairs; ++n) output_keys[n] = Pair::row(n) < kBatchRows ? rows.find(Pair::row(n)) : kNoRow;
#pragma unroll 1
    for (u32 done = 0; done < count; done += kBatchUnits) {
      const u32 units = smaller(kBatchUnits, count - done);
      Pair pairs[kPairs];
      const auto for_each_pair = [&](auto visit) MPKC_INLINE_LAMBDA {
#pragma unroll
        for (u32 n = 0; n < kPairs; ++n) {
          if (output_keys[n] == kNoRow || Pair::unit(n) >= units) continue;
          const u32 of_matrix = (first + done + Pair::unit(n)) * kTileRows + ptx::thread() % 4 * 2;
          visit(n, rows.context(output_keys[n]), rows.output(output_keys[n], of_matrix));
        }
      };
      for_each_pair([&](u32 n, const Context& c, u32 g) MPKC_INLINE_LAMBDA { pairs[n].start(c, g); });
      float sums[kBatchTiles][4] = {};
#pragma unroll 1
      for (u32 turn = 0; turn < kTileTurns; ++turn) {
        if (kTileTurns > 1 || done == 0) columns.take_next(rows);
        if (turn + done == 0) mark(rows.c, Moment::kInputsReady);
#pragma unroll
        for (u32 tile = 0; tile < kBatchTiles; tile += Strip::kSlotTurns) {
          if (tile >= units * S::kWays) break;
          multiply_slot(ring, columns.fragments, turn, sums, tile);
        }
      }
#pragma unroll
      for (u32 n = 0; n < 4 * kBatchTiles; ++n) {
        scratch<Scratch>().sums[warp()][n / 4][n / 2 % 2 * 64 + lane() * 2 + n % 2] = sums[n / 4][n % 4];
      }
      sync_task();
      for_each_pair([&](u32 n, const Context& c, u32 g) MPKC_INLINE_LAMBDA { pairs[n].finish(c, g, n); });
      sync_task();
    }
  }

 private:
  static constexpr u32 kRowsPolledWhole = 4;
  static constexpr u32 kPairs = ceil_div(kBatchRows * kBatchUnits * kTileRows / 2, kThreads);

  // How many turns of the operand are on their way at once.
  static constexpr u32 kDepth = smaller(kTileTurns, kMovableRegisters ? 3 : 2);

  // A warp's strips of the operand, turn by turn. A lane has parts of the rows lane / 4 and 8 after it.
  template <class Rows>
  class Columns {
   public:
    u32 fragments[8][4] = {};  // operand A of a turn's eight mmas

    MPKC_INLINE Columns(const Rows& rows, u32 turns) : keys_{rows.find(lane() / 4), rows.find(lane() / 4 + 8)}, turns_(turns) {
#pragma unroll
      for (u32 n = 0; n < 32 * kDepth; ++n) words_[n / 32][n / 16 % 2][n % 16] = Operand::kMinusZeros;
    }

    MPKC_INLINE void take_next(const Rows& rows) {
      const bool has_few_rows = rows.c.rows() <= kRowsPolledWhole;
      if (Operand::kIsTagged && turn_ == 0 && !has_few_rows) await_sample(rows);
      // The place that the last turn has left is filled first. While few rows wait for their first turn, they poll all
      // places, or each would need a trip of its own afterwards.
      const u32 own = turn_ % kDepth, first_turn = turn_ - own;
      const auto start = [&](u32 place) { return start_of(first_turn + place + (place < own ? kDepth : 0)); };
      u32 missing = turn_ == 0 ? ~0u : kDepth > 1 && turn_ + kDepth - 1 < turns_ ? 1 << (own + kDepth - 1) % kDepth : 0;
      for (u32 polls = 1;; ++polls) {
#pragma unroll
        for (u32 place = 0; place < kDepth; ++place) {
          if (missing >> place & 1) fetch(rows, words_[place], start(place));
        }
        missing = 0;
#pragma unroll
        for (u32 place = 0; place < kDepth; ++place) {
          if (place == own || (turn_ == 0 && has_few_rows)) missing |= !has_arrived(words_[place], start(place)) << place;
        }
        if (!missing || (polls % 64 == 0 && abandoned(kOtherSms))) break;
      }
      ptx::sync_warp();
      // A load and an `mma` want their registers in different orders. Unless the words become new values here, ptxas
      // moves them for every tile. No launch has so many steps that this changes them.
#pragma unroll
      for (u32 place = 0; place < kDepth; ++place) {
        if (place != own) continue;
#pragma unroll
        for (u32 n = 0; n < 32; ++n) fragments[n / 4][n % 4] = words_[place][n % 2][n / 2] ^ rows.c.step >> 31;
      }
      ++turn_;
      if (kDepth == 1 && kTileTurns > 1 && turn_ < turns_) fetch(rows, words_[0], start_of(turn_));
    }

   private:
    using Words16 = u32[16];  // the lane's two columns of each block of a strip

    static MPKC_INLINE u32 start_of(u32 turn) { return (turn % kTileTurns * kWarps + warp()) * kStripColumns; }

    MPKC_INLINE void fetch(const Rows& rows, Words16 (&to)[2], u32 start) const {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        if (keys_[half] == kNoRow) continue;
        const u32 *row = Operand::row(rows.context(keys_[half])), column = rows.first_column(keys_[half]) + start;
#pragma unroll
        for (u32 block = 0; block < 16; block += Rows::kIsAligned ? 4 : 1) {
          if (S::kColumns % (kWarps * kStripColumns) && start + 8 * block >= S::kColumns) break;
          if constexpr (Rows::kIsAligned) {
            Words<4> four;
            ptx::load_relaxed(four.word, row + (column / 2 + lane() % 4 * 4) + 4 * block);
#pragma unroll
            for (u32 n = 0; n < 4; ++n) to[half][block + n] = four.word[n];
          } else {
            to[half][block] = load_word(row + Operand::word_of(column + 8 * block + lane() % 4 * 2));
          }
        }
      }
    }

    // Nobody writes the columns after the last, so they become zeros that have arrived.
    MPKC_INLINE bool has_arrived(Words16 (&words)[2], u32 start) const {
      if (S::kColumns % (kWarps * kStripColumns) && start >= S::kColumns) return true;
      if (S::kColumns % kStripColumns && start + kStripColumns > S::kColumns) {
#pragma unroll
        for (u32 n = 0; n < 32; ++n) {
          const u32 column = start + n / 2 * 8 + lane() % 4 * 2;
          const u32 kept = column + 1 < S::kColumns ? ~0u : column < S::kColumns ? 0xffff : 0;
          words[n % 2][n / 2] = (words[n % 2][n / 2] & kept) | (Operand::kMinusZeros & ~kept);
        }
      }
      return Operand::arrived(words[0]) & Operand::arrived(words[1]);
    }

    // If all SMs polled all of a large operand, they would crowd out those that still have to write it.
    MPKC_INLINE void await_sample(const Rows& rows) const {
      const u32 key = keys_[0], column = start_of(lane() % kDepth) + lane() / 4 * 16;
      if (key != kNoRow && column + 1 < S::kColumns) {
        const u32* from = Operand::row(rows.context(key)) + Operand::word_of(rows.first_column(key) + column);
        u32 word[1] = {};
        poll<1>([&](u32) { ptx::load_relaxed(word, from); }, [&](u32) { return Operand::arrived(word); });
      }
      ptx::sync_warp();
    }

    const u32 keys_[2], turns_;
    u32 turn_ = 0;
    Words16 words_[kDepth][2];
  };

  // A slot that is not full leaves stale bytes in its last tiles. They are multiplied too, and then dropped.
  static MPKC_INLINE void multiply_slot(RingConsumer& ring, const u32 (&fragments)[8][4], u32 turn,
                                        float (&sums)[kBatchTiles][4], u32 first_tile) {
    constexpr u32 kTiles = smaller(Strip::kSlotTurns, kBatchTiles);
    Strip strips[kTiles];
    StripReader<Strip> reader;
#pragma unroll
    for (u32 n = 0; n < kTiles; ++n) reader.take(strips[n], ring, n, n + 1 == kTiles);
    if (kTileStrips % kWarps && turn * kWarps + warp() >= kTileStrips) return;
#pragma unroll
    for (u32 n = 0; n < kTiles; ++n) {
      if (first_tile + n >= kBatchTiles) break;
      const Blocks weights = strips[n].decode();
      float odd[4] = {};  // a second chain
#pragma unroll
      for (u32 k = 0; k < 4; ++k) {
        ptx::mma(sums[first_tile + n], fragments[2 * k], weights.of[k][0], weights.of[k][1]);
        ptx::mma(odd, fragments[2 * k + 1], weights.of[k][2], weights.of[k][3]);
      }
#pragma unroll
      for (u32 e = 0; e < 4; ++e) sums[first_tile + n][e] += odd[e];
    }
  }

  // Two neighbouring outputs of one row. A thread's first pair is of the first rows, so few rows need no other.
  struct Pair {
    Element<Epilogue> elements[2];

    static MPKC_INLINE u32 unit(u32 n) { return (n * kThreads + ptx::thread()) / 4 % kBatchUnits; }
    static MPKC_INLINE u32 row(u32 n) { return (n * kThreads + ptx::thread()) / 4 / kBatchUnits; }
    static MPKC_INLINE u32 real(u32 g) {
      return Epilogue::kVectors % kTileRows ? smaller(g, Epilogue::kVectors - 1) : g;
    }

    MPKC_INLINE void start(const Context& c, u32 g) { elements[0].start(c, real(g)), elements[1].start(c, real(g + 1)); }

    MPKC_INLINE void finish(const Context& c, u32 g, u32 n) {
      float accumulators[2][S::kWays] = {}, values[2];
#pragma unroll
      for (u32 part = 0; part < S::kWays * kWarps; ++part) {
        const float* sums = scratch<Scratch>().sums[part % kWarps][unit(n) * S::kWays + part / kWarps];
#pragma unroll
        for (u32 e = 0; e < 2; ++e) accumulators[e][part / kWarps] += sums[row(n) * kTileRows + ptx::thread() % 4 * 2 + e];
      }
#pragma unroll
      for (u32 e = 0; e < 2; ++e) values[e] = elements[e].finish(c, real(g + e), nullptr, accumulators[e]);
      store_within<typename S::Output, Epilogue::kVectors>(c, 0, g, values);
    }
  };
};
