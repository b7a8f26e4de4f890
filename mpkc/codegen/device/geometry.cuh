// The sizes that all tasks agree on, and small integer helpers.
#pragma once
#include "ptx.cuh"

// How many warps run tasks.
constexpr u32 kWarps = 8;
constexpr u32 kThreads = 32 * kWarps;
// Of the other four warps, up to three fill the rings and one is the watchdog.
constexpr u32 kBlockThreads = kThreads + 128;
constexpr u32 kSlotBytes = 16384;
constexpr u32 kMaxSlots = 16;
// The scratch follows, where `wgmma` wants swizzled rows to start.
constexpr u32 kControlBytes = 512;
// How many rows a matmul multiplies at once.
constexpr u32 kBatchRows = 16, kPrefillRows = 256;
// A panel of a prefill's operand fills a slot if it has that many rows.
constexpr u32 kPanelRowBytes = kSlotBytes / kPrefillRows, kPanelColumns = kPanelRowBytes / 2;
constexpr u32 kPageTokens = 64;

// Packed weights, as in runtime_loader/weights/layout.py. A strip is the part of a tile that one warp takes from one
// slot.
constexpr u32 kTileRows = 8;
constexpr u32 kBlockBytes = 128;
constexpr u32 kStripColumns = 128;
constexpr u32 kStripBytes = 2 * kTileRows * kStripColumns;
static_assert(kSlotBytes == kWarps * kStripBytes);

MPKC_INLINE constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
MPKC_INLINE constexpr u32 round_up(u32 a, u32 b) { return ceil_div(a, b) * b; }
MPKC_INLINE constexpr u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
MPKC_INLINE constexpr u32 larger(u32 a, u32 b) { return a > b ? a : b; }
MPKC_INLINE constexpr u32 round_up_to_power_of_two(u32 a) {
  u32 power = 1;
  while (power < a) power *= 2;
  return power;
}
MPKC_INLINE constexpr u32 common_divisor(u32 a, u32 b) {
  for (u32 rest = 0; b; a = b, b = rest) rest = a % b;
  return a;
}

// Where an element lies, in elements, in eight rows stored as 8x8 blocks.
MPKC_INLINE constexpr u32 blocked(u32 row, u32 column) { return column / 8 * 64 + row * 8 + column % 8; }

// The same in a panel, which is its rows one after the other. Each row's four runs of 8 columns are swizzled, so that
// the same columns of eight rows lie in different banks.
MPKC_INLINE constexpr u32 in_panel(u32 row, u32 column) { return row * kPanelColumns + (column ^ row / 2 % 4 * 8); }

// The iterations of a loop to which something belongs. `before` counts those before an iteration, which numbers the
// copies of a weight and the layers of a state.
struct EveryLayer {
  static MPKC_INLINE bool has(u32) { return true; }
  static MPKC_INLINE u32 before(u32 iteration) { return iteration; }
};

// Bit n of the masks stands for iteration n.
template <u64... kMasks>
struct SomeLayers {
  static MPKC_INLINE bool has(u32 iteration) {
    u32 mask = 0;
    return (((iteration / 64 == mask++) & bool(kMasks >> iteration % 64 & 1)) || ...);
  }

  static MPKC_INLINE u32 before(u32 iteration) {
    u32 mask = 0, count = 0;
    const u64 in_own_mask = (1ull << iteration % 64) - 1;
    const auto below = [=](u32 n) { return n < iteration / 64 ? ~0ull : n == iteration / 64 ? in_own_mask : 0; };
    ((count += ptx::count_bits(kMasks & below(mask++))), ...);
    return count;
  }
};

MPKC_INLINE u32 load_word(const u32* from) {
  u32 word[1];
  ptx::load_relaxed(word, from);
  return word[0];
}

MPKC_INLINE u32 load_system_word(const u32* from) {
  u32 word[1];
  ptx::load_system(word, from);
  return word[0];
}

MPKC_INLINE void store_system_word(u32* to, u32 word) { ptx::store_system<1>(to, {word}); }

MPKC_INLINE u32 warp() { return ptx::thread() / 32; }
MPKC_INLINE u32 lane() { return ptx::thread() % 32; }
MPKC_INLINE void sync_task() { ptx::sync_first_threads<kThreads>(); }
