// What the FP4 formats share: E2M1 codes, and a scale of one byte for each group.
//
// With its three low bits at bits 6 to 8 of a BF16 number and its sign at bit 15, a code is 2^-126 of its number,
// subnormal ones too. So one multiplication by the scale decodes it, and no FP4 instruction is needed. BF16 cannot hold
// 2^126 times every scale. A strip therefore has 2^62 times the scale and decodes to 2^-64 of the weights, and the
// matmul's epilogue multiplies its FP32 sums by that `headroom` again. Powers of two change no other bit.
#pragma once
#include "format.cuh"

// A word has four pairs of codes. Three lie as BF16 numbers have them, rotated left by 0, 3 and 6 bits. That leaves
// bits 0, 1, 3 and 4 of each half, from which one multiplication, without carries, moves the fourth pair into place.
struct E2m1Word {
  static constexpr u32 kPair = 0x81c081c0;

  static MPKC_INLINE u32 pair(u32 word, u32 n) {
    return (n < 3 ? rotate_left(word, 32 - 3 * n) : (word & 0x001b001b) * (1 << 3 | 1 << 8 | 1 << 14)) & kPair;
  }

  // Pair n is nibble n of each half of `nibbles`.
  static MPKC_INLINE u32 from(u32 nibbles) {
    const u32 last = nibbles >> 12;
    u32 word = (last & 0x00030003) << 3 | (last >> 2 & 0x00030003);
    for (u32 n = 0; n < 3; ++n) {
      const u32 codes = nibbles >> 4 * n;
      word |= rotate_left((codes & 0x00070007) << 6 | (codes & 0x00080008) << 12, 3 * n);
    }
    return word;
  }

 private:
  static MPKC_INLINE u32 rotate_left(u32 word, u32 bits) { return word << bits % 32 | word >> (32 - bits) % 32; }
};

// A strip has the codes as a CodedStrip has them, then a byte for each row and group, then kOwnBytes for the format.
template <u32 kGroup, u32 kOwnBytes = 0>
struct E2m1Strip {
  static constexpr bool kHasCodes = true;
  static constexpr u32 kGroups = kStripColumns / kGroup, kScalesAt = kTileRows * kStripColumns / 2;
  static constexpr u32 kOwnBytesAt = kScalesAt + kTileRows * kGroups;
  static constexpr u32 kStripBytes = kOwnBytesAt + kOwnBytes, kSlotTurns = 4;

  u32 words[4], scale_bytes[kGroups / 4];

  MPKC_INLINE void load(const char* slot, u32 number) {
    const char* strip = slot + number * kStripBytes;
    ptx::load_shared(words, strip + lane() * 16);
#pragma unroll
    for (u32 n = 0; n < kGroups / 4; ++n)
      scale_bytes[n] = reinterpret_cast<const u32*>(strip + kScalesAt + lane() / 4 * kGroups)[n];
  }

 protected:
  // `to_scales(bytes, odd)` gives the even or the odd bytes of a word as two BF16 scales.
  template <class ToScales>
  MPKC_INLINE Blocks decode_with(ToScales to_scales) const {
    u32 scales[kGroups / 4][2];
#pragma unroll
    for (u32 n = 0; n < kGroups / 2; ++n) scales[n / 2][n % 2] = to_scales(scale_bytes[n / 2], n % 2);
    Blocks blocks;
#pragma unroll
    for (u32 block = 0; block < 16; ++block) {
      const u32 group = block * 8 / kGroup, two = scales[group / 4][group % 2];
      const u32 scale = group % 4 < 2 ? ptx::low_half_twice(two) : ptx::high_half_twice(two);
      blocks.of[block / 4][block % 4] = multiply_bf16x2(E2m1Word::pair(words[block / 4], block % 4), scale);
    }
    return blocks;
  }
};

// In its jobs, `scales` are bytes, as checkpoints have them. `Format` derives from this, and has these static
// functions:
//   choose(largest)  the byte for a group whose largest weight has this size
//   scale_of(byte)   the scale that a byte stands for
template <class Format, class Strip>
struct E2m1Packer : CodePacker<Format, 4> {
  static MPKC_INLINE u32 arrange(u32 nibbles) { return E2m1Word::from(nibbles); }

 protected:
  static constexpr u32 kGroup = kStripColumns / Strip::kGroups;

  // Quantizes this block's row, divided by `global_scale`.
  static MPKC_INLINE void quantize_row(const QuantizeJob& job, float global_scale) {
    const u32 groups = ceil_div(job.columns, kGroup);
    for (u32 group = ptx::thread(); group < groups; group += kThreads) {
      const u64 row = ptx::block() * job.columns;
      const u64 start = row + group * kGroup, stop = row + smaller((group + 1) * kGroup, job.columns);
      float largest = 0;
      for (u64 at = start; at < stop; ++at) largest = fn::max(largest, fabsf(read_source(job, at)));
      const u8 byte = Format::choose(largest / global_scale);
      reinterpret_cast<u8*>(job.scales)[u64(ptx::block()) * groups + group] = byte;
      for (u64 at = start; at < stop; ++at)
        job.codes[at] = nearest_code(read_source(job, at) / global_scale / Format::scale_of(byte));
    }
  }

  // Lays out this block's row. `store(byte)` gives what a strip holds for a scale.
  template <class Store>
  static MPKC_INLINE void pack_row(const CodesJob& job, Store store) {
    CodePacker<Format, 4>::pack_codes(job);
    const u8* bytes = reinterpret_cast<const u8*>(job.scales) + ptx::block() * job.scales_in_row;
    for (u32 group = ptx::thread(); group < job.groups; group += kThreads) {
      if (job.scale_columns[group] == ~0u) continue;
      char* scales = strip_at(job, group * kGroup) + Strip::kScalesAt + row_in_tile(job) * Strip::kGroups;
      scales[group % Strip::kGroups] = store(bytes[job.scale_columns[group]]);
    }
  }

 private:
  // Ties go to the even code. E2M1 counts in steps of 0.5 up to 2, of 1 up to 4, and then of 2.
  static MPKC_INLINE u8 nearest_code(float number) {
    const float size = fminf(fabsf(number), 6);
    const float index = size < 2 ? rintf(2 * size) : size < 4 ? rintf(size) + 2 : rintf(size / 2) + 4;
    return u32(index) | (ptx::as_bits(number) >> 28 & 8);
  }
};
