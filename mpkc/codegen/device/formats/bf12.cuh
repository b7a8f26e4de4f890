// BF16 in 12 bits, without loss. runtime_loader/weights/formats/bf12.py describes a strip.
#pragma once
#include "format.cuh"

MPKC_INLINE u32* spill_at(const Spills& spills, u32 number) {
  return reinterpret_cast<u32*>(reinterpret_cast<u64>(&spills) + spills.distance) + 128 * u64(number);
}

struct Bf12 {
  static constexpr bool kHasCodes = true;
  static constexpr u32 kHeaderOffset = 3 * 32 * 16, kStripBytes = kHeaderOffset + 16, kSlotTurns = 2;
  static constexpr u32 kMostPatches = 3, kSpilled = ~0u;

  // Byte b of word n belongs to the lane's column b % 2 in block 2 n + b / 2.
  u32 low[8], high[8];

  // The last strips of a slot may be stale, so no header is trusted.
  MPKC_INLINE void load(const char* slot, u32 number) {
    const char* strip = slot + number * kStripBytes;
    u32 nibbles[4], header[4];
    ptx::load_shared(header, strip + kHeaderOffset);
    ptx::load_shared(nibbles, strip + (64 + lane()) * 16);
    ptx::load_shared(low, strip + lane() * 16), ptx::load_shared(low + 4, strip + (32 + lane()) * 16);
#pragma unroll
    for (u32 n = 0; n < 8; ++n) high[n] = widened(nibbles[n / 2], n, header[0]);
    if (header[1] == 0) return;
    if (header[1] == kSpilled) return add_spill(*control().spills, header[2]);
#pragma unroll 1
    for (u32 patch = header[1]; patch; patch = header[2], header[2] = header[3], header[3] = 0) {
      const u32 own = patch >> 8, bits = (patch >> 1 & 127) << own % 4 * 8;
#pragma unroll
      for (u32 n = 0; n < 8; ++n) high[n] ^= own / 4 == 8 * lane() + n ? bits : 0;
    }
  }

  MPKC_INLINE Blocks decode() const {
    Blocks blocks;
#pragma unroll
    for (u32 block = 0; block < 16; ++block) {
      blocks.of[block / 4][block % 4] = ptx::pick_bytes(low[block / 2], high[block / 2], block % 2 ? 0x7362 : 0x5140);
    }
    return blocks;
  }

  // One weight of a tile in global memory. `weights` is the buffer that holds it.
  static MPKC_INLINE u32 element(const char* weights, const char* tile, u32 row, u32 column) {
    const u32* strip = reinterpret_cast<const u32*>(tile + column / kStripColumns * kStripBytes);
    const u32 block = column % kStripColumns / 8, own_lane = row * 4 + column % 8 / 2, n = block / 2;
    const u32 shift = (block % 2 * 2 + column % 2) * 8;
    const u32 upper = high_word(strip, *reinterpret_cast<const Spills*>(weights), own_lane, n);
    return (strip[low_place(own_lane, n)] >> shift & 255) | (upper >> shift & 255) << 8;
  }

  // In words, from the start of a strip or of a spill.
  static MPKC_INLINE u32 low_place(u32 own_lane, u32 n) { return (n / 4 * 32 + own_lane) * 4 + n % 4; }
  static MPKC_INLINE u32 nibble_place(u32 own_lane, u32 n) { return 4 * own_lane + n / 2; }

  static MPKC_INLINE u32 high_word(const u32* strip, const Spills& spills, u32 own_lane, u32 n) {
    const u32* header = strip + kHeaderOffset / 4;
    const u32 word = widened(strip[256 + nibble_place(own_lane, n)], n, header[0]);
    if (header[1] == kSpilled) return word | spilled(spill_at(spills, header[2])[nibble_place(own_lane, n)], n);
    u32 patches = 0;
#pragma unroll
    for (u32 k = 1; k <= kMostPatches; ++k) {
      if (header[k] >> 10 == 8 * own_lane + n) patches ^= (header[k] >> 1 & 127) << (header[k] >> 8) % 4 * 8;
    }
    return word ^ patches;
  }

  // An odd word's nibbles are turned by four bits, so that two words share one.
  static MPKC_INLINE u32 widened(u32 nibbles, u32 n, u32 bases) {
    return ((n % 2 ? nibbles >> 4 | nibbles << 28 : nibbles) & 0x87878787) + bases;
  }
  static MPKC_INLINE u32 narrowed(u32 offsets, u32 n) { return n % 2 ? offsets << 4 | offsets >> 28 : offsets; }
  static MPKC_INLINE u32 spilled(u32 nibbles, u32 n) { return (n % 2 ? nibbles >> 1 : nibbles << 3) & 0x78787878; }

 private:
  MPKC_INLINE void add_spill(const Spills& spills, u32 number) {
    if (number >= spills.capacity) return;
    u32 nibbles[4];
    ptx::load_constant(nibbles, spill_at(spills, number) + 4 * lane());
#pragma unroll
    for (u32 n = 0; n < 8; ++n) high[n] |= spilled(nibbles[n / 2], n);
  }
};

#if !defined(MPKC_PART) || MPKC_PART == 0
// One strip, with the job's rows in place of its own. Packing it twice gives the same, so a job can be repeated.
// A warp does it, and each lane has the weights that it has in a matmul.
class Bf12Packer {
 public:
  MPKC_INLINE Bf12Packer(const CompressJob& job, u64 tile, u32 strip)
      : job_(job),
        strip_(reinterpret_cast<u32*>(job.rows.target + tile * job.rows.tile_stride + strip * Bf12::kStripBytes)),
        first_column_(strip * kStripColumns + lane() % 4 * 2) {
    const u64 row = tile * kTileRows + lane() / 4 - job.rows.first_row;
#pragma unroll
    for (u32 n = 0; n < 8; ++n) read_word(row, n);
  }

  // If there is no room for its spill, it only counts that, and leaves the strip as it was. All lanes have read the old
  // strip by the time that they agree on the base.
  MPKC_INLINE void pack() {
    u32 top = 7, outliers = 0;
    for_each_exponent([&](u32, u32 exponent) { top = larger(top, exponent); });
    const u32 base = ptx::warp_max(top) - 7;
    for_each_exponent([&](u32, u32 exponent) { outliers += exponent < base; });
    outliers = ptx::warp_sum(outliers);
    u32 header[4] = {base * 0x01010101, 0, 0, 0};
    if (outliers > Bf12::kMostPatches) {
      header[0] = 0, header[1] = Bf12::kSpilled, header[2] = ptx::warp_max(lane() == 0 ? place_of_spill() : 0);
      if (header[2] >= job_.spills->capacity) return;
    } else {
#pragma unroll
      for (u32 n = 0; n < Bf12::kMostPatches; ++n) {
        if (n < outliers) header[1 + n] = largest_patch(base, n ? header[n] : ~0u);
      }
    }
    store_codes(header);
    if (lane() == 0) store(strip_ + Bf12::kHeaderOffset / 4, header);
  }

 private:
  static MPKC_INLINE void store(u32* to, const u32* words) {
    struct alignas(16) Four {
      u32 of[4];
    };
    *reinterpret_cast<Four*>(to) = {{words[0], words[1], words[2], words[3]}};
  }

  MPKC_INLINE u32 column_of(u32 n, u32 byte) const { return first_column_ + (2 * n + byte / 2) * 8 + byte % 2; }

  MPKC_INLINE void read_word(u64 row, u32 n) {
    if (row >= job_.count) {
      low_[n] = strip_[Bf12::low_place(lane(), n)], high_[n] = Bf12::high_word(strip_, *job_.spills, lane(), n);
      return;
    }
    low_[n] = high_[n] = 0;
#pragma unroll
    for (u32 byte = 0; byte < 4; ++byte) {
      const u32 column = column_of(n, byte);
      const u32 bits = column < job_.rows.columns ? read_bf16(job_.rows, row * job_.rows.columns + column) : 0;
      low_[n] |= (bits & 255) << 8 * byte, high_[n] |= bits >> 8 << 8 * byte;
    }
  }

  // Each weight's place in the strip, and the upper seven bits of its exponent. Columns that pad a row are left out.
  template <class Visit>
  MPKC_INLINE void for_each_exponent(Visit visit) const {
#pragma unroll
    for (u32 at = 0; at < 32; ++at) {
      if (column_of(at / 4, at % 4) < job_.matrix_columns) visit(32 * lane() + at, high_[at / 4] >> at % 4 * 8 & 127);
    }
  }

  MPKC_INLINE u32 place_of_spill() const {
    const u32* old = strip_ + Bf12::kHeaderOffset / 4;
    return old[1] == Bf12::kSpilled ? old[2] : ptx::increment_acquire_release(&job_.spills->used);
  }

  MPKC_INLINE u32 largest_patch(u32 base, u32 below) const {
    u32 largest = 0;
    for_each_exponent([&](u32 place, u32 exponent) {
      const u32 patch = place << 8 | (exponent ^ base) << 1 | 1;
      if (exponent < base && patch < below) largest = larger(largest, patch);
    });
    return ptx::warp_max(largest);
  }

  MPKC_INLINE void store_codes(const u32 (&header)[4]) const {
    const bool spills = header[1] == Bf12::kSpilled;
    const u32 base = header[0] & 127;
    u32 nibbles[4] = {}, spill[4] = {};
#pragma unroll
    for (u32 n = 0; n < 8; ++n) {
      u32 offsets = high_[n] & (spills ? 0x87878787 : 0x80808080);
#pragma unroll
      for (u32 byte = 0; byte < 4; ++byte) {
        if (!spills) offsets |= (larger(high_[n] >> 8 * byte & 127, base) - base) << 8 * byte;
      }
      nibbles[n / 2] |= Bf12::narrowed(offsets, n);
      spill[n / 2] |= (high_[n] & 0x78787878) >> 3 << n % 2 * 4;
    }
    store(strip_ + Bf12::low_place(lane(), 0), low_), store(strip_ + Bf12::low_place(lane(), 4), low_ + 4);
    store(strip_ + 256 + 4 * lane(), nibbles);
    if (spills) store(spill_at(*job_.spills, header[2]) + 4 * lane(), spill);
  }

  const CompressJob& job_;
  u32* const strip_;
  const u32 first_column_;
  u32 low_[8], high_[8];
};

// A warp takes one strip of the tiles that the job's rows touch.
MPKC_KERNEL(kThreads) mpkc_compress(const CompressJob job) {
  const u32 strips = ceil_div(job.matrix_columns, kStripColumns), own = ptx::block() * kWarps + warp();
  const u64 tile = job.rows.first_row / kTileRows + own / strips;
  if (tile * kTileRows < job.rows.first_row + job.count) Bf12Packer(job, tile, own % strips).pack();
}

// A thread takes one of the job's strips. This is where that strip has the number of its spill, or null.
MPKC_INLINE u32* spill_number(const SpillsJob& job) {
  const u32 own = ptx::block() * kThreads + ptx::thread(), strips = job.strips;
  if (own / strips >= job.tiles) return nullptr;
  char* strip = job.first_tile + own / strips * job.tile_stride + own % strips * Bf12::kStripBytes;
  u32* header = reinterpret_cast<u32*>(strip + Bf12::kHeaderOffset);
  return header[1] == Bf12::kSpilled ? header + 2 : nullptr;
}

// Sets the table's word for each spill that is in use.
MPKC_KERNEL(kThreads) mpkc_mark_spills(const SpillsJob job) {
  if (const u32* number = spill_number(job)) job.table[*number] = 1;
}

// Moves each spill to the place that the table has for it. None is moved to a place that is in use.
MPKC_KERNEL(kThreads) mpkc_move_spills(const SpillsJob job) {
  u32* number = spill_number(job);
  if (!number) return;
  const u64 from = *number, to = job.table[from];
  if (to == from) return;
#pragma unroll 4
  for (u32 n = 0; n < 128; ++n) job.words[128 * to + n] = job.words[128 * from + n];
  *number = to;
}
#endif
