// A function's inputs and outputs, read and written where the caller has them.
#pragma once
#include "attention/cache.cuh"

#if MPKC_ARRAYS

enum class Type { kFloat32, kBfloat16, kFloat16 };

// Element by element, so that an array needs no more than the alignment of its type. A prefill computes whole tiles of
// rows: those past the last read the last one, and store nothing.
template <u32 kNumber, Type kType>
struct Elements {
  template <int kCount>
  static MPKC_INLINE void fetch(Words<kCount>& to, const Context& c, u32 index) {
    const char* from = row(c, c.entry == Entry::kPrefill ? smaller(c.row, c.rows() - 1) : c.row);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if constexpr (kType == Type::kFloat32) {
        to.word[n] = reinterpret_cast<const u32*>(from)[u64(index) + n];
      } else {
        const u16 bits = reinterpret_cast<const u16*>(from)[u64(index) + n];
        to.word[n] = kType == Type::kBfloat16 ? u32(bits) << 16 : ptx::as_bits(ptx::from_f16(bits));
      }
    }
  }

  template <int kCount>
  static MPKC_INLINE void store(const Context& c, u32 index, const float (&values)[kCount]) {
    if (c.entry == Entry::kPrefill && c.row >= c.rows()) return;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if constexpr (kType == Type::kFloat32) {
        reinterpret_cast<float*>(row(c, c.row))[u64(index) + n] = values[n];
      } else {
        reinterpret_cast<u16*>(row(c, c.row))[u64(index) + n] =
            kType == Type::kBfloat16 ? u16(ptx::to_bf16x2(values[n], 0)) : ptx::to_f16(values[n]);
      }
    }
  }

 private:
  static MPKC_INLINE char* row(const Context& c, u32 number) {
    return c.launch.arrays[kNumber].address + number * c.launch.arrays[kNumber].row_stride;
  }
};

// Keys and values as [head][position][element] in BF16. A slot of the ring has a piece of the keys, then of the values.
template <u32 kKeys, u32 kValues, u32 kLength, u32 kHeadCount, u32 kSize>
struct CallerCache : CacheEntry<kSize, 0, false> {
  static constexpr bool kIsCallers = true;
  static constexpr u32 kHeads = kHeadCount;
  static constexpr u32 kVectorBytes = 2 * kSize, kHalfBytes = CallerCache::kPieceTokens * kVectorBytes;
  static_assert(CallerCache::kPaddedSize == kSize);

  static MPKC_INLINE u32 tokens(const Context& c) { return kLength ? kLength : c.past(); }

  static MPKC_INLINE const char* keys(const Context& c, u32 head, u32 position) { return at<kKeys>(c, head, position); }
  static MPKC_INLINE const char* values(const Context& c, u32 head, u32 position) {
    return at<kValues>(c, head, position);
  }

 private:
  template <u32 kNumber>
  static MPKC_INLINE const char* at(const Context& c, u32 head, u32 position) {
    const Array& array = c.launch.arrays[kNumber];
    return array.address + c.row * array.row_stride + head * array.head_stride + u64(position) * kVectorBytes;
  }
};

#endif
