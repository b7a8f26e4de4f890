// What the weight formats share. Each has a header in formats/ and an object in runtime_loader/weights/formats/.
//
// A format's strip type holds a lane's part of a strip, which is 8 rows by 128 columns. It has:
//   kStripBytes         the size of a strip in memory
//   kSlotTurns          how many strips each warp takes from one slot of the ring
//   kHasCodes           false if a strip is BF16 blocks, which the tensor cores can load as they are
//   load(slot, number)  copies that strip of a slot into registers
//   decode()            gives its Blocks, so that every matmul takes every format
//   element(...)        one weight in global memory, in the formats that an embedding may have
// A quantized format also has a packer, whose `quantize` and `pack` are the bodies of two kernels in weights.cuh.
#pragma once
#include "functions.cuh"
#include "ring.cuh"

using u8 = unsigned char;

// A strip as 16 BF16 blocks of 8x8, as `ldmatrix` gives them: lane 4 r + c has columns 2 c and 2 c + 1 of row r.
struct Blocks {
  u32 of[4][4];  // [n][m] is block 4 n + m
};

// An element of the floats that runtime_loader/cuda/staging.py has put on the GPU for a job.
template <class Job>
MPKC_INLINE float read_source(const Job& job, u64 at) {
  enum { kBf16, kF16, kF32 };
  const u16* halves = static_cast<const u16*>(job.source);
  return job.source_type == kF32   ? static_cast<const float*>(job.source)[at]
         : job.source_type == kF16 ? ptx::from_f16(halves[at])
                                   : ptx::as_float(u32(halves[at]) << 16);
}

// BF16 keeps its bits, those of a NaN too.
template <class Job>
MPKC_INLINE u32 read_bf16(const Job& job, u64 at) {
  return job.source_type == 0 ? static_cast<const u16*>(job.source)[at] : ptx::to_bf16x2(read_source(job, at), 0);
}

MPKC_INLINE u32 multiply_bf16x2(u32 a, u32 b) {
  constexpr u32 kMinusZeros = 0x80008000;  // adding them changes no number
  return ptx::multiply_add_bf16x2(a, b, kMinusZeros);
}

// A block of `mpkc_pack_codes` takes one row. These say where that row goes.
MPKC_INLINE u32 row_in_tile(const CodesJob& job) { return (job.first_row + ptx::block()) % kTileRows; }

MPKC_INLINE char* strip_at(const CodesJob& job, u32 column) {
  const u64 tile = (job.first_row + ptx::block()) / kTileRows;
  return job.target + tile * job.tile_stride + column / kStripColumns * job.strip_bytes;
}

// A strip of codes of 4 or 8 bits. It holds each lane's words side by side, 16 bytes at a time, and then a Scale for
// each group and row. A word covers 16 / kBits blocks: its low half has the first of the lane's two columns in each,
// and its high half the second.
template <u32 kBits, u32 kGroup, class Scale = u32>
struct CodedStrip {
  static constexpr bool kHasCodes = true;
  static constexpr u32 kGroups = kStripColumns / kGroup, kCodeBytes = kTileRows * kStripColumns * kBits / 8;
  static constexpr u32 kStripBytes = kCodeBytes + sizeof(Scale) * kTileRows * kGroups, kSlotTurns = 16 / kBits;

  u32 words[kBits], scales[kGroups];

  MPKC_INLINE void load(const char* slot, u32 number) {
    const char* strip = slot + number * kStripBytes;
#pragma unroll
    for (u32 n = 0; n < kBits / 4; ++n) ptx::load_shared(words + 4 * n, strip + (32 * n + lane()) * 16);
#pragma unroll
    for (u32 n = 0; n < kGroups; ++n)
      scales[n] = reinterpret_cast<const Scale*>(strip + kCodeBytes)[n * kTileRows + lane() / 4];
  }

  MPKC_INLINE u32 scale_of(u32 block) const { return scales[block * 8 / kGroup]; }

  // Two BF16 numbers times the BF16 number in the low half of the block's scale.
  MPKC_INLINE u32 scaled(u32 pair, u32 block) const {
    return multiply_bf16x2(pair, ptx::low_half_twice(scale_of(block)));
  }
};

struct GroupScale {
  float scale, zero_point;
};

// The nearest scale that BF16 can hold and that a weight can be divided by.
MPKC_INLINE float usable_scale(float exact) { return ptx::as_float(ptx::to_bf16x2(0, fn::max(exact, 0x1p-100f))); }

// The packer of a CodedStrip. A block takes one row. `Format` derives from this, and has these static functions:
//   choose(below, above)  the GroupScale for weights from -below to above. A NaN weight makes both NaN
//   encode(number, zero)  the nearest code to a weight that has been divided by its scale
//   store(group_scale)    the Scale that a strip holds
//   is_nan(code)          if a code can mean NaN. Its group then gets a NaN scale, so the decoder need not test for it
//   arrange(word)         if the decoder wants a word's bits in another order
template <class Format, u32 kBits>
struct CodePacker {
  static MPKC_INLINE bool is_nan(u32) { return false; }
  static MPKC_INLINE u32 arrange(u32 word) { return word; }

  static MPKC_INLINE void quantize(const QuantizeJob& job) {
    const u32 groups = ceil_div(job.columns, job.group);
    for (u32 group = ptx::thread(); group < groups; group += kThreads) {
      const u64 row = ptx::block() * job.columns;
      const u64 start = row + group * job.group, stop = row + smaller((group + 1) * job.group, job.columns);
      float below = 0, above = 0;
      for (u64 at = start; at < stop; ++at) {
        const float value = read_source(job, at);
        below = fn::max(below, -value), above = fn::max(above, value);
      }
      const GroupScale chosen = Format::choose(below, above);
      job.scales[u64(ptx::block()) * groups + group] = chosen.scale;
      if (job.extras) job.extras[u64(ptx::block()) * groups + group] = u8(chosen.zero_point);
      for (u64 at = start; at < stop; ++at)
        job.codes[at] = Format::encode(read_source(job, at) / chosen.scale, chosen.zero_point);
    }
  }

  static MPKC_INLINE void pack(const CodesJob& job) {
    pack_codes(job);
    const u32 group_size = job.group;
    for (u32 group = ptx::thread(); group < job.groups; group += kThreads) {
      if (job.scale_columns[group] == ~0u) continue;
      const u32 first = group * group_size;
      const u64 at = ptx::block() * job.scales_in_row + job.scale_columns[group];
      bool has_nan = false;
      for (u32 column = first; column < first + group_size; ++column) has_nan |= Format::is_nan(code_at(job, column));
      auto scale =
          Format::store({has_nan ? ptx::as_float(~0u) : job.scales[at], float(job.extras ? job.extras[at] : 0)});
      char* scales = strip_at(job, first) + kTileRows * kStripColumns * kBits / 8;
      const u32 number = first % kStripColumns / group_size;
      reinterpret_cast<decltype(scale)*>(scales)[number * kTileRows + row_in_tile(job)] = scale;
    }
  }

 protected:
  static MPKC_INLINE void pack_codes(const CodesJob& job) {
    constexpr u32 kWordBlocks = 16 / kBits, kWordColumns = 8 * kWordBlocks;
    for (u32 n = ptx::thread(); n < job.groups * job.group / kWordColumns * 4; n += kThreads) {
      const u32 first = n / 4 * kWordColumns, pair = n % 4;
      u32 word = 0;
      for (u32 m = 0; m < 2 * kWordBlocks; ++m)
        word |= code_at(job, first + m % kWordBlocks * 8 + 2 * pair + m / kWordBlocks) << m * kBits;
      const u32 number = first % kStripColumns / kWordColumns, lane = row_in_tile(job) * 4 + pair;
      reinterpret_cast<u32*>(strip_at(job, first))[(number / 4 * 32 + lane) * 4 + number % 4] = Format::arrange(word);
    }
  }

 private:
  // The code in a column of this block's row, or 0 for padding.
  static MPKC_INLINE u32 code_at(const CodesJob& job, u32 column) {
    if (job.column_offsets[column] == ~0u) return 0;
    const u32 at = job.row_offsets[ptx::block()] + job.column_offsets[column];
    return job.source_bits == 8 ? job.codes[at] : job.codes[at / 2] >> at % 2 * 4 & 15;
  }
};

// The same strip of two tiles, as operand A of eight mmas.
struct TilePair {
  u32 of[kStripColumns / 16][4];
};

// Copies a strip of a slot into registers, and the one that lies `gap` bytes after it.
template <class Strip, bool = Strip::kHasCodes>
struct StripPair {
  Strip strips[2];

  StripPair() = default;
  MPKC_INLINE StripPair(const char* slot, u32 number, int gap) {
    strips[0].load(slot, number), strips[1].load(slot + gap, number);
  }

  MPKC_INLINE TilePair decode() const {
    TilePair pair;
#pragma unroll
    for (u32 tile = 0; tile < 2; ++tile) {
      const Blocks blocks = strips[tile].decode();
#pragma unroll
      for (u32 n = 0; n < 16; ++n) pair.of[n / 2][n % 2 * 2 + tile] = blocks.of[n / 4][n % 4];
    }
    return pair;
  }
};

template <class Strip>
struct StripPair<Strip, false> {
  TilePair pair;

  StripPair() = default;
  MPKC_INLINE StripPair(const char* slot, u32 number, int gap) {
    // Otherwise the compiler keeps all eight offsets in registers.
    const int own =
        ptx::opaque(number * kStripBytes + lane() / 8 % 2 * gap + lane() / 16 * kBlockBytes + lane() % 8 * 16);
#pragma unroll
    for (u32 n = 0; n < kStripColumns / 16; ++n) ptx::load_matrices(pair.of[n], slot + own + 2 * n * kBlockBytes);
  }

  MPKC_INLINE const TilePair& decode() const { return pair; }
};
