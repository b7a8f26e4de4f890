// The keys or the values of a chunk as they are stored, in BF16 or in FP8: two groups of 8 positions.
#pragma once
#include "storage.cuh"

// `load` gives the 16 columns of one step of an `mma`, as BF16. Registers 0 and 1 are of the first group.
template <u32 kPaddedSize, bool kFp8>
struct ChunkVectors {
  static constexpr u32 kGroupBytes = 8 * 2 * kPaddedSize;

  const char* row;  // the one that this lane names to `ldmatrix`

  // `offset` is added last, so that keys and values share one address and it moves into the instructions.
  static MPKC_INLINE ChunkVectors at(const char* first_group, int gap, u32 offset = 0) {
    return {first_group + (int(lane() / 16) * gap + int(lane() / 8 % 2 * kBlockBytes + lane() % 8 * 16)) + offset};
  }

  template <bool kTransposed>
  MPKC_INLINE void load(u32 (&to)[4], u32 step) const {
    const char* from = row + step * 2 * kBlockBytes;
    kTransposed ? ptx::load_matrices_transposed(to, from) : ptx::load_matrices(to, from);
  }
};

// A vector in FP8 is E4M3 codes times a power of two, which puts its largest element between 128 and 256. So an
// element keeps all three bits of its mantissa down to 2^-13 of the largest, and only those past 57,344 saturate.
//
// With its bits moved under BF16's sign, a code is 2^-120 of its number, so decoding is one multiplication by a
// *factor* of 2^120 times the scale, on any GPU. The 16 bits at column j of a block hold the codes of the columns j and
// 8 + j of a step: the first where BF16 wants it, and the second in the bits that this leaves. The factors follow a
// group's blocks. No code is NaN, but the factor of a vector that is not finite is.
template <u32 kPaddedSize>
struct ChunkVectors<kPaddedSize, true> {
  static constexpr u32 kCodeBytes = 8 * kPaddedSize, kGroupBytes = kCodeBytes + 8 * sizeof(u16);

  const char* row;
  u32 factors[2][2];  // by whether a load is transposed, and by the group: those of the lane's two elements

  static MPKC_INLINE ChunkVectors at(const char* first_group, int gap, u32 offset = 0) {
    ChunkVectors vectors{first_group + (int(lane() / 16) * gap + int(lane() % 8 * 16)) + offset};
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const char* own = first_group + group * gap + offset + kCodeBytes;
      vectors.factors[0][group] = ptx::low_half_twice(reinterpret_cast<const u16*>(own)[lane() / 4]);
      vectors.factors[1][group] = reinterpret_cast<const u32*>(own)[lane() % 4];
    }
    return vectors;
  }

  template <bool kTransposed>
  MPKC_INLINE void load(u32 (&to)[4], u32 step) const {
    const char* from = row + step * kBlockBytes;
    kTransposed ? ptx::load_matrices_transposed(to, from) : ptx::load_matrices(to, from);
#pragma unroll
    for (u32 group = 0; group < 2; ++group) {
      const u32 codes = to[2 * group], factor = factors[kTransposed][group];
      to[2 * group] = times(codes & 0x87f087f0, factor);
      to[2 * group + 1] = times(ptx::mask_and_join(codes << 4, 0x80f080f0, codes >> 4 & 0x07000700), factor);
    }
  }

  // A warp rounds the BF16 vector that it has staged in shared memory, with element i at `blocked(0, i)`. It stores the
  // codes in a row of `group`, unless that is null.
  template <u32 kSize>
  static MPKC_INLINE void encode(u16* staged, char* group, u32 row) {
    constexpr u32 kTurns = ceil_div(kPaddedSize, 64);
    const auto column = [](u32 turn) { return turn * 64 + lane() / 8 * 16 + lane() % 8; };
    const auto element = [&](u32 i) { return i < kSize ? u32(staged[blocked(0, i)]) : 0; };
    u32 first[kTurns], second[kTurns], largest = 0;
    ptx::sync_warp();
#pragma unroll
    for (u32 n = 0; n < kTurns; ++n) {
      first[n] = element(column(n)), second[n] = element(column(n) + 8);
      largest = larger(largest, larger(first[n] & 0x7fff, second[n] & 0x7fff));
    }
    largest = ptx::warp_max(largest);
    const u32 exponent = smaller(larger(largest >> 7, 127 - 64), 127 + 14);  // with BF16's bias
    const u32 factor = largest >= 0x7f80 ? 0x7fc0 : (exponent - 7 + 120) << 7;
    const float inverse_scale = ptx::as_float((2 * 127 + 7 - exponent) << 23);
#pragma unroll
    for (u32 n = 0; n < kTurns; ++n) {
      if (column(n) >= kPaddedSize) continue;
      const u32 low = tiny_code(first[n], inverse_scale), high = tiny_code(second[n], inverse_scale);
      const u32 rounded = times(low | high << 16, ptx::low_half_twice(factor));
      staged[blocked(0, column(n))] = u16(rounded), staged[blocked(0, column(n) + 8)] = u16(rounded >> 16);
      const u32 codes = low | (high >> 4 & 0x080f) | (high << 4 & 0x7000);
      if (group) reinterpret_cast<u16*>(group)[blocked(row, n * 32 + lane())] = u16(codes);
    }
    if (group && lane() == 0) factor_in(group, row) = u16(factor);
    ptx::sync_warp();
  }

  static MPKC_INLINE u16& factor_in(char* group, u32 row) { return reinterpret_cast<u16*>(group + kCodeBytes)[row]; }

 private:
  static MPKC_INLINE u32 times(u32 pair, u32 factors) { return ptx::multiply_add_bf16x2(pair, factors, 0x80008000); }

  // Rounds to nearest, ties to even. After the shift by 2^-120, E4M3's subnormal numbers are those of FP32.
  static MPKC_INLINE u32 tiny_code(u32 number, float inverse_scale) {
    const u32 bits = ptx::as_bits(fminf(ptx::as_float((number & 0x7fff) << 16) * inverse_scale, 448) * 0x1p-120f);
    return (number & 0x8000) | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20 << 4;
  }
};
