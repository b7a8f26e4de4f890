// NVFP4. A weight's scale is its group's E4M3 scale times a global one, rounded to BF16.
//
// For a group, a strip stores bits 4 to 11 of 2^117 times its scale in BF16. The exponent bits above those are all
// ones, so E4M3's subnormal scales are normal here, and 255 is NaN. The matrices of one matmul have different global
// scales, so each row has its own after that: 6 bits of exponent, from 2^-48 up, and 10 of mantissa.
#pragma once
#include "e2m1.cuh"
#include "formats/fp8.cuh"

template <u32 kGroup>
struct Nvfp4 : E2m1Strip<kGroup, 2 * kTileRows> {
  using Base = E2m1Strip<kGroup, 2 * kTileRows>;
  static_assert(kGroup == 16);

  u32 global_scale;

  MPKC_INLINE void load(const char* slot, u32 number) {
    Base::load(slot, number);
    global_scale = reinterpret_cast<const u16*>(slot + number * Base::kStripBytes + Base::kOwnBytesAt)[lane() / 4];
  }

  MPKC_INLINE Blocks decode() const {
    // 2^-55 of the global scale, as the sum of two BF16 numbers. A scale times the low one is exact.
    const u32 whole = (global_scale << 13) + ((127 - 48 - 55) << 23);
    const u32 rest = ptx::as_bits(ptx::as_float(whole) - ptx::as_float(whole & 0xffff0000));
    const u32 high = ptx::high_half_twice(whole), low = ptx::high_half_twice(rest);
    return this->decode_with([=](u32 bytes, bool odd) {
      const u32 scales = ptx::mask_and_join(odd ? bytes >> 4 : bytes << 4, 0x0ff00ff0, 0x70007000);
      return ptx::multiply_add_bf16x2(scales, high, multiply_bf16x2(scales, low));
    });
  }
};

struct Nvfp4Packer : E2m1Packer<Nvfp4Packer, Nvfp4<16>> {
  // Each row gets a global scale of its own. The threads of a pack kernel never meet, so each finds it for itself.
  static MPKC_INLINE void quantize(const QuantizeJob& job) {
    if (ptx::thread() * kGroup >= job.columns) return;
    float largest = 0;
    for (u32 column = 0; column < job.columns; ++column)
      largest = fn::max(largest, fabsf(read_source(job, ptx::block() * job.columns + column)));
    const float global_scale = stored(largest / (6 * 448));
    if (ptx::thread() == 0) reinterpret_cast<float*>(job.extras)[ptx::block()] = global_scale;
    quantize_row(job, global_scale);
  }

  // A scale of zero becomes 2^-20, which is 2^-11 of the next one.
  static MPKC_INLINE void pack(const CodesJob& job) {
    const float global_scale = stored(reinterpret_cast<const float*>(job.extras)[ptx::block()]);
    pack_row(job, [=](u8 byte) {
      const bool is_number = byte < 0x7f && global_scale == global_scale;
      return is_number ? ptx::as_bits(fn::max(scale_of(byte), 0x1p-20f) * 0x1p117f) >> 20 & 255 : 255;
    });
    for (u32 first = ptx::thread() * kStripColumns; first < job.groups * kGroup; first += kThreads * kStripColumns) {
      u16* of_rows = reinterpret_cast<u16*>(strip_at(job, first) + Nvfp4<16>::kOwnBytesAt);
      of_rows[row_in_tile(job)] = (ptx::as_bits(global_scale) - ptx::as_bits(0x1p-48f)) >> 13;
    }
  }

  static MPKC_INLINE u8 choose(float largest) { return Fp8Packer::encode(fn::max(largest / 6, 0x1p-9f), 0); }
  static MPKC_INLINE float scale_of(u8 byte) { return ptx::as_float(u32(byte) << 20) * 0x1p120f; }

 private:
  // What a strip keeps of a global scale. One that is out of all proportion becomes NaN, so that its rows fail.
  static MPKC_INLINE float stored(float exact) {
    const u32 rounded = (ptx::as_bits(fn::max(exact, 0x1p-48f)) + 0x1000) >> 13 << 13;
    return ptx::as_float(exact >= 0 && exact <= 0x1p15f ? rounded : ~0u);
  }
};
