// epilogue(matrix @ operand) for up to 16 rows, which are the M of an `mma`.
//
// Warp w takes strip w of every 8, and holds the same columns of the operand in registers while the tiles stream past.
// An operand that is too wide for those comes in rounds, each of which a batch of tiles shares.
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
  static constexpr u32 kRounds = ceil_div(kTileTurns, kMovableRegisters ? 4 : 2);
  static constexpr u32 kRoundTurns = ceil_div(kTileTurns, kRounds), kRoundStrips = kRoundTurns * kWarps;
  static constexpr u32 kSlotStrips = Strip::kSlotTurns * kWarps;
  static constexpr u32 kSlotTiles = kRounds == 1 ? larger(1, kSlotStrips / kTileStrips) : 1;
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
      for (u32 round = 0; round < kRounds; ++round) {
#pragma unroll 1
        for (u32 tile = batch; tile < batch_end; tile += kSlotTiles) {
          const char* from = S::Matrix::at(c) + (u64(tile) * kTileStrips + round * kRoundStrips) * Strip::kStripBytes;
          const u32 strips = strips_of(round) * smaller(kSlotTiles, batch_end - tile);
#pragma unroll 1
          for (u32 done = 0; done < strips; done += kSlotStrips) {
            ring.copy<kSlotStrips * Strip::kStripBytes>(from + done * Strip::kStripBytes,
                                                        smaller(kSlotStrips, strips - done) * Strip::kStripBytes);
          }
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
    const u32 keys[2] = {rows.find(lane() / 4), rows.find(lane() / 4 + 8)};
    u32 output_keys[kPairs];
#pragma unroll
    for (u32 n = 0; n < kPairs; ++n) output_keys[n] = Pair::row(n) < kBatchRows ? rows.find(Pair::row(n)) : kNoRow;
    Columns columns = {};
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
#pragma unroll 1
      for (u32 round = 0; round < kRounds; ++round) {
        if (kRounds > 1 || done == 0) columns.fetch(rows, keys, round);
        if (round + done == 0) mark(rows.c, Moment::kInputsReady);
        Held slot;
#pragma unroll 1
        for (u32 tile = 0; tile < units * S::kWays; ++tile) {
          multiply_tile(ring, slot, columns, round, tile, tile + 1 == units * S::kWays);
        }
      }
      sync_task();
      for_each_pair([&](u32 n, const Context& c, u32 g) MPKC_INLINE_LAMBDA { pairs[n].finish(c, g, n); });
      sync_task();
    }
  }

 private:
  static constexpr u32 kRowsPolledWhole = 4;
  static constexpr u32 kPairs = ceil_div(kBatchRows * kBatchUnits * kTileRows / 2, kThreads);

  static MPKC_INLINE u32 strips_of(u32 round) {
    return kTileStrips % kRoundStrips == 0 ? kRoundStrips : smaller(kRoundStrips, kTileStrips - round * kRoundStrips);
  }

  // A warp's strips of one round of the operand. A lane has parts of the rows lane / 4 and 8 after it.
  struct Columns {
    u32 words[kRoundTurns][2][16];  // the lane's two columns of each block

    template <class Rows>
    MPKC_INLINE void fetch(const Rows& rows, const u32 (&keys)[2], u32 round) {
      const auto start = [&](u32 n) { return (round * kRoundStrips + n / 2 * kWarps + warp()) * kStripColumns; };
      const auto fetch_strip = [&](u32 n) MPKC_INLINE_LAMBDA {
        const u32 key = keys[n % 2];
        load<Rows::kIsAligned>(words[n / 2][n % 2], Operand::row(rows.context(key)), rows.first_column(key), start(n));
      };
      if (Operand::kIsTagged && rows.c.rows() > kRowsPolledWhole) await_sample(rows, keys[0], start(lane() % kRoundTurns * 2));
#pragma unroll
      for (u32 n = 0; n < 2 * kRoundTurns; ++n) {
#pragma unroll
        for (u32& word : words[n / 2][n % 2]) word = Operand::kMinusZeros;
        if (keys[n % 2] != kNoRow) fetch_strip(n);
      }
      poll<2 * kRoundTurns>(fetch_strip, [&](u32 n) MPKC_INLINE_LAMBDA {
        if (n % 2 && keys[1] == kNoRow) return true;
        if (S::kColumns % 32 && n / 2 == (kTileTurns - 1) % kRoundTurns) trim(words[n / 2][n % 2], start(n));
        return Operand::arrived(words[n / 2][n % 2]);
      });
      ptx::sync_warp();
      // A load and an `mma` want their registers in different orders. Unless the words become new values here, ptxas
      // moves them for every tile. No launch has so many steps that this changes them.
#pragma unroll
      for (u32 n = 0; n < 32 * kRoundTurns; ++n) words[n / 32][n % 2][n / 2 % 16] ^= rows.c.step >> 31;
    }

    // If all SMs polled all of a large operand, they would crowd out those that still have to write it.
    template <class Rows>
    static MPKC_INLINE void await_sample(const Rows& rows, u32 key, u32 start) {
      if (const u32 column = start + lane() / 4 * 16; key != kNoRow && column + 1 < S::kColumns) {
        const u32* from = Operand::row(rows.context(key)) + Operand::word_of(rows.first_column(key) + column);
        u32 word[1] = {};
        poll<1>([&](u32) { ptx::load_relaxed(word, from); }, [&](u32) { return Operand::arrived(word); });
      }
      ptx::sync_warp();
    }

    template <bool kIsAligned>
    static MPKC_INLINE void load(u32 (&to)[16], const u32* row, u32 first_column, u32 start) {
      constexpr bool kIsWhole = S::kColumns == kRounds * kRoundStrips * kStripColumns;
#pragma unroll
      for (u32 block = 0; block < 16; block += kIsAligned ? 4 : 1) {
        if (!kIsWhole && start + 8 * block >= S::kColumns) break;
        if constexpr (kIsAligned) {
          Words<4> four;
          ptx::load_relaxed(four.word, row + ((first_column + start) / 2 + lane() % 4 * 4) + 4 * block);
#pragma unroll
          for (u32 n = 0; n < 4; ++n) to[block + n] = four.word[n];
        } else {
          to[block] = load_word(row + Operand::word_of(first_column + start + 8 * block + lane() % 4 * 2));
        }
      }
    }

    // Nobody writes the columns after the last.
    static MPKC_INLINE void trim(u32 (&words)[16], u32 start) {
#pragma unroll
      for (u32 block = 0; block < 16; ++block) {
        const u32 column = start + 8 * block + lane() % 4 * 2;
        const u32 kept = column + 1 < S::kColumns ? ~0u : column < S::kColumns ? 0xffff : 0;
        words[block] = (words[block] & kept) | (Operand::kMinusZeros & ~kept);
      }
    }

    MPKC_INLINE void multiply(u32 turn, const Blocks& weights, float (&chains)[2][4]) const {
      const auto& [upper, lower] = words[turn];
#pragma unroll
      for (u32 block = 0; block < 16; block += 2) {
        const u32 rows[4] = {upper[block], lower[block], upper[block + 1], lower[block + 1]};
        ptx::mma(chains[block / 2 % 2], rows, weights.of[block / 4][block % 4], weights.of[block / 4][block % 4 + 1]);
      }
    }
  };

  // Adds one round of a tile to this warp's sums in shared memory.
  static MPKC_INLINE void multiply_tile(RingConsumer& ring, Held& slot, const Columns& columns, u32 round, u32 tile,
                                        bool is_last) {
    float* sums = scratch<Scratch>().sums[warp()][tile] + 2 * lane();
    float chains[2][4] = {};
#pragma unroll
    for (u32 n = 0; n < 4; ++n) chains[0][n] = round > 0 ? sums[n / 2 * 64 + n % 2] : 0;
    const auto has_strip = [&](u32 turn) {
      return turn < kRoundTurns && (kTileStrips % kRoundStrips == 0 || turn * kWarps + warp() < strips_of(round));
    };
#pragma unroll
    for (u32 first = 0; first < kRoundTurns; first += Strip::kSlotTurns) {
      if (first * kWarps >= strips_of(round)) break;
      if (tile % kSlotTiles == 0) slot = ring.acquire();
      Strip strips[Strip::kSlotTurns] = {};
#pragma unroll
      for (u32 n = 0; n < Strip::kSlotTurns; ++n) {
        if (has_strip(first + n)) strips[n].load(slot.data, tile % kSlotTiles * kTileStrips + n * kWarps + warp());
      }
      if ((tile + 1) % kSlotTiles == 0 || is_last) ring.release(slot);
#pragma unroll
      for (u32 n = 0; n < Strip::kSlotTurns; ++n) {
        if (has_strip(first + n)) columns.multiply(smaller(first + n, kRoundTurns - 1), strips[n].decode(), chains);
      }
    }
#pragma unroll
    for (u32 n = 0; n < 4; ++n) sums[n / 2 * 64 + n % 2] = chains[0][n] + chains[1][n];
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
