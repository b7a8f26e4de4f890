// MXFP4. A scale is a power of two, and a strip stores the BF16 exponent of 2^62 times it.
#pragma once
#include "e2m1.cuh"

template <u32 kGroup>
struct Mxfp4 : E2m1Strip<kGroup> {
  static_assert(kGroup == 32);

  MPKC_INLINE Blocks decode() const {
    return this->decode_with([](u32 bytes, bool odd) { return (odd ? bytes >> 1 : bytes << 7) & 0x7f807f80; });
  }
};

struct Mxfp4Packer : E2m1Packer<Mxfp4Packer, Mxfp4<32>> {
  static MPKC_INLINE void quantize(const QuantizeJob& job) { quantize_row(job, 1); }

  // E8M0's NaN and the scales above 2^65 become infinite, so that their rows fail.
  static MPKC_INLINE void pack(const CodesJob& job) {
    pack_row(job, [](u8 byte) { return smaller(byte + 62, 255); });
  }

  // Rounds up, so that no weight is clipped.
  static MPKC_INLINE u8 choose(float largest) {
    return smaller((ptx::as_bits(fn::max(largest / 6, 0x1p-100f)) + 0x7fffff) >> 23, 255);
  }

  static MPKC_INLINE float scale_of(u8 byte) { return ptx::as_float(u32(byte) << 23); }
};
