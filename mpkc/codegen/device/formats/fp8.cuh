// FP8 E4M3. With its bits moved under BF16's sign, a code is 2^-120 of its number, subnormal ones too. A strip stores
// 2^120 times the scale, as BF16, to make up for that. So decoding needs no FP8 instruction.
#pragma once
#include "format.cuh"

template <u32 kGroup>
struct Fp8 : CodedStrip<8, kGroup> {
  MPKC_INLINE Blocks decode() const {
    Blocks blocks;
#pragma unroll
    for (u32 block = 0; block < 16; ++block) {
      const u32 word = this->words[block / 2];
      const u32 signs = (block % 2 ? word : word << 8) & 0x80008000;
      const u32 tiny = ptx::mask_and_join(block % 2 ? word >> 4 : word << 4, 0x07f007f0, signs);
      blocks.of[block / 4][block % 4] = this->scaled(tiny, block);
    }
    return blocks;
  }
};

struct Fp8Packer : CodePacker<Fp8Packer, 8> {
  static MPKC_INLINE GroupScale choose(float below, float above) { return {usable_scale(fn::max(below, above) / 448)}; }

  // Rounds to nearest, ties to even. Below 2^-6, E4M3 counts in steps of 2^-9.
  static MPKC_INLINE u8 encode(float number, float) {
    const float size = fminf(fabsf(number), 448);
    const u32 bits = ptx::as_bits(size) - (120u << 23);
    const u32 code = size < 0x1p-6f ? u32(rintf(size * 512)) : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return code | (ptx::as_bits(number) >> 24 & 0x80);
  }

  static MPKC_INLINE u32 store(GroupScale group) { return ptx::to_bf16x2(group.scale * 0x1p120f, 0); }
  static MPKC_INLINE bool is_nan(u32 code) { return (code & 0x7f) == 0x7f; }
};
