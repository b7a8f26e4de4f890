// The encodings of a strip of weights: 8 rows by 128 columns. Each decodes to BF16 blocks as `ldmatrix` would give
// them, so one matmul serves them all. Lane 4 r + c has columns 2 c and 2 c + 1 of row r, in each of the 16 blocks.
//
// A strip of codes holds each lane's words side by side, 16 bytes at a time. A word for each group and row follows:
// the scale as BF16 in its low half, and for INT4 -(128 + zero point) in its high half.
#pragma once
#include "ring.cuh"

struct Blocks {
  u32 of[4][4];  // [n][m] is block 4 n + m
};

struct Bf16 {
  static constexpr bool kHasCodes = false;
  static constexpr u32 kStripBytes = ::kStripBytes, kSlotTurns = 1;  // in a turn, each warp takes a strip

  Blocks blocks;

  MPKC_INLINE void load(const char* slot, u32 number) {
    const char* row = slot + number * kStripBytes + lane() * 16;
#pragma unroll
    for (u32 n = 0; n < 4; ++n) ptx::load_matrices(blocks.of[n], row + n * 4 * kBlockBytes);
  }

  MPKC_INLINE const Blocks& decode() const { return blocks; }
};

template <u32 kBits, u32 kGroup>
struct CodedStrip {
  static constexpr bool kHasCodes = true;
  static constexpr u32 kGroups = kStripColumns / kGroup, kCodeBytes = kTileRows * kStripColumns * kBits / 8;
  static constexpr u32 kStripBytes = kCodeBytes + 4 * kTileRows * kGroups, kSlotTurns = 16 / kBits;
  static constexpr u32 kMinusZeros = 0x80008000;  // adding them changes no number

  u32 words[kBits], scales[kGroups];

  MPKC_INLINE void load(const char* slot, u32 number) {
    const char* strip = slot + number * kStripBytes;
#pragma unroll
    for (u32 n = 0; n < kBits / 4; ++n) ptx::load_shared(words + 4 * n, strip + (32 * n + lane()) * 16);
#pragma unroll
    for (u32 n = 0; n < kGroups; ++n)
      scales[n] = reinterpret_cast<const u32*>(strip + kCodeBytes)[n * kTileRows + lane() / 4];
  }

  MPKC_INLINE u32 scale_of(u32 block) const { return scales[block * 8 / kGroup]; }
};

// Nibbles m and m + 4 of word n are a lane's pair in block 4 n + m. Put below the exponent of 128, a code q is 128 + q.
template <u32 kGroup>
struct Int4 : CodedStrip<4, kGroup> {
  MPKC_INLINE Blocks decode() const {
    constexpr u32 kOnes = 0x3f803f80;
    Blocks blocks;
#pragma unroll
    for (u32 block = 0; block < 16; ++block) {
      const u32 biased = ptx::mask_and_join(this->words[block / 4] >> block % 4 * 4, 0x000f000f, 0x43004300);
      const u32 exact = ptx::multiply_add_bf16x2(biased, kOnes, ptx::high_half_twice(this->scale_of(block)));
      blocks.of[block / 4][block % 4] =
          ptx::multiply_add_bf16x2(exact, ptx::low_half_twice(this->scale_of(block)), this->kMinusZeros);
    }
    return blocks;
  }
};

// Bytes m and m + 2 of word n are a lane's pair in block 2 n + m. With its bits moved under BF16's sign, an E4M3 number
// is 2^-120 of itself, subnormal ones too, and the stored scale makes up for that. This needs no FP8 instruction.
template <u32 kGroup>
struct Fp8 : CodedStrip<8, kGroup> {
  MPKC_INLINE Blocks decode() const {
    Blocks blocks;
#pragma unroll
    for (u32 block = 0; block < 16; ++block) {
      const u32 word = this->words[block / 2];
      const u32 signs = (block % 2 ? word : word << 8) & 0x80008000;
      const u32 tiny = ptx::mask_and_join(block % 2 ? word >> 4 : word << 4, 0x07f007f0, signs);
      blocks.of[block / 4][block % 4] =
          ptx::multiply_add_bf16x2(tiny, ptx::low_half_twice(this->scale_of(block)), this->kMinusZeros);
    }
    return blocks;
  }
};

// Takes this warp's strips out of the ring. `turn` counts them from the start of a slot, and is a constant.
template <class Encoding>
class StripReader {
 public:
  MPKC_INLINE void take(Encoding& strip, RingConsumer& ring, u32 turn, bool is_last) {
    if (turn % Encoding::kSlotTurns == 0) slot_ = ring.acquire();
    strip.load(slot_.data, turn % Encoding::kSlotTurns * kWarps + warp());
    if ((turn + 1) % Encoding::kSlotTurns == 0 || is_last) ring.release(slot_);
  }

 private:
  Held slot_;
};
