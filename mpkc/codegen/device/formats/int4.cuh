// Unsigned 4-bit integers with zero points. Put below the exponent of 128, a code q is the BF16 number 128 + q. A strip
// stores two BF16 numbers for a group: the scale in the low half of a word, and -(128 + zero point) in the high half.
#pragma once
#include "format.cuh"

template <u32 kGroup>
struct Int4 : CodedStrip<4, kGroup> {
  MPKC_INLINE Blocks decode() const {
    constexpr u32 kOnes = 0x3f803f80;
    Blocks blocks;
#pragma unroll
    for (u32 block = 0; block < 16; ++block) {
      const u32 biased = ptx::mask_and_join(this->words[block / 4] >> block % 4 * 4, 0x000f000f, 0x43004300);
      const u32 exact = ptx::multiply_add_bf16x2(biased, kOnes, ptx::high_half_twice(this->scale_of(block)));
      blocks.of[block / 4][block % 4] = this->scaled(exact, block);
    }
    return blocks;
  }
};

struct Int4Packer : CodePacker<Int4Packer, 4> {
  static MPKC_INLINE GroupScale choose(float below, float above) {
    const float scale = usable_scale((above + below) / 15);
    return {scale, float(encode(below / scale, 0))};
  }

  static MPKC_INLINE u8 encode(float number, float zero) { return u8(fminf(fmaxf(rintf(number) + zero, 0), 15)); }
  static MPKC_INLINE u32 store(GroupScale group) { return ptx::to_bf16x2(group.scale, -128 - group.zero_point); }
};
