// The device's side of toy.py. A strip stores the exponent of each scale.
#pragma once
#include "format.cuh"

template <u32 kGroup>
struct Toy : CodedStrip<4, kGroup, u8> {
  MPKC_INLINE Blocks decode() const {
    Blocks blocks;
    for (u32 block = 0; block < 16; ++block) {
      const u32 word = this->words[block / 4] >> block % 4 * 4;
      const float scale = ptx::as_float(this->scale_of(block) << 23);
      blocks.of[block / 4][block % 4] = ptx::to_bf16x2(((word & 15) - 8.f) * scale, ((word >> 16 & 15) - 8.f) * scale);
    }
    return blocks;
  }
};

struct ToyPacker : CodePacker<ToyPacker, 4> {
  static MPKC_INLINE GroupScale choose(float below, float above) {
    return {ptx::as_float(ptx::as_bits(fn::max(fn::max(below, above) / 4, 0x1p-100f)) >> 23 << 23)};
  }

  static MPKC_INLINE u8 encode(float number, float) { return u8(fminf(fmaxf(rintf(number) + 8, 0), 15)); }
  static MPKC_INLINE u8 store(GroupScale group) { return ptx::as_bits(group.scale) >> 23; }
};
