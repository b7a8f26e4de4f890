// Stands in for the device library's ptx.cuh, following the PTX ISA's description of each instruction.
#pragma once
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "fibers.h"

#define MPKC_INLINE inline
#define MPKC_INLINE_LAMBDA
#define MPKC_TABLE const
#define MPKC_EXPORTED_TABLE
#define MPKC_KERNEL(threads) void

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

namespace ptx {

inline u32 unhoisted(u32 value) { return value; }
inline u32 thread() { return sim::current->index; }
inline u32 block() { return sim::current->block->index; }
inline char* shared_memory() { return sim::current->block->shared.get(); }

// Now and then the clock leaps by more than a second, as when another process has had the GPU.
inline u32 nanoseconds() { return sim::current->nanoseconds += sim::random() % 4096 == 0 ? 1500000000 : 0; }
inline void sleep(u32) { sim::yield(); }

inline float as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 as_bits(float value) { return std::bit_cast<u32>(value); }

inline u32 to_bf16(float value) {
  return value != value ? 0x7fff : (as_bits(value) + 0x7fff + (as_bits(value) >> 16 & 1)) >> 16;
}

inline u32 to_bf16x2(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline u16 to_f16(float value) { return std::bit_cast<u16>(_Float16(value)); }
inline float from_f16(u16 bits) { return std::bit_cast<_Float16>(bits); }
inline u32 multiply_add_bf16x2(u32 a, u32 b, u32 c) {
  const auto half = [=](u32 shift) {
    const auto number = [=](u32 pair) { return as_float(pair >> shift << 16); };
    return std::fma(number(a), number(b), number(c));  // exact in FP32 for the codes and scales that it gets
  };
  return to_bf16x2(half(0), half(16));
}

inline u32 mask_and_join(u32 value, u32 mask, u32 other) { return (value & mask) | other; }
inline u32 low_half_twice(u32 word) { return (word & 0xffff) * 0x10001; }
inline u32 high_half_twice(u32 word) { return (word >> 16) * 0x10001; }
inline float exp2(float x) { return std::exp2(x); }
inline float log2(float x) { return std::log2(x); }
inline float divide(float x, float y) { return x / y; }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline float sin_near_zero(float x) { return std::abs(x) < 7 ? std::sin(x) : NAN; }
inline float cos_near_zero(float x) { return std::abs(x) < 7 ? std::cos(x) : NAN; }

inline void sync_warp() { sim::exchange(__func__, 0); }
inline void sync_block() { sim::meet(sim::current->block->whole, sim::current->block->warps.size() * 32); }

template <int kThreads>
void sync_first_threads() {
  sim::meet(sim::current->block->first_threads, kThreads);
}

template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}

inline float shuffle(float value, u32 lane) { return sim::exchange(__func__, value)[lane]; }
inline float shuffle_xor(float value, u32 mask) { return sim::exchange(__func__, value)[thread() ^ mask]; }

inline u32 warp_max(u32 value) {
  const auto values = sim::exchange(__func__, value);
  for (u32 lane = 0; lane < 32; ++lane) value = std::max(value, values[lane]);
  return value;
}

inline u32 warp_sum(u32 value) {
  const auto values = sim::exchange(__func__, value);
  u32 sum = 0;
  for (u32 lane = 0; lane < 32; ++lane) sum += values[lane];
  return sum;
}

inline void require_aligned(const void* address, u32 bytes) {
  sim::require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "a misaligned access");
}

inline void require_shared(const void* address, u32 bytes) {
  const uintptr_t offset = static_cast<const char*>(address) - shared_memory();
  sim::require(offset % 16 == 0 && offset <= sim::current->block->shared_bytes - bytes, "a bad shared address");
}

inline void load_shared(u32* four_words, const void* from) {
  require_shared(from, 16);
  std::memcpy(four_words, from, 16);
}

inline void load_either_way(u32 (&m)[4], const void* row, bool transposed) {
  require_shared(row, 16);
  const auto rows = sim::exchange(__func__, static_cast<const u16*>(row));
  const u32 r = thread() % 32 / 4, c = thread() % 4 * 2;
  for (u32 n = 0; n < 4; ++n) {
    m[n] = transposed ? rows[8 * n + c][r] | u32(rows[8 * n + c + 1][r]) << 16
                      : rows[8 * n + r][c] | u32(rows[8 * n + r][c + 1]) << 16;
  }
}

inline void load_matrices(u32 (&m)[4], const void* row) { load_either_way(m, row, false); }
inline void load_matrices_transposed(u32 (&m)[4], const void* row) { load_either_way(m, row, true); }

inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const auto lanes = sim::exchange(__func__, std::array<u32, 6>{a[0], a[1], a[2], a[3], b0, b1});
  for (u32 n = 0; n < 4; ++n) {
    const u32 row = thread() % 32 / 4, column = thread() % 4 * 2 + n % 2;
    for (u32 k = 0; k < 16; k += 2) {
      const u32 x = lanes[row * 4 + k % 8 / 2][k / 8 * 2 + n / 2], y = lanes[column * 4 + k % 8 / 2][4 + k / 8];
      c[n] += as_float(x << 16) * as_float(y << 16) + as_float(x & 0xffff0000) * as_float(y & 0xffff0000);
    }
  }
}

struct SharedMatrix {
  const char* start;
  u32 column_stride, row_stride;

  const u16* row(u32 row, u32 block) const {
    return reinterpret_cast<const u16*>(start + row / 8 * row_stride + block * column_stride) + row % 8 * 8;
  }
};

inline void begin_wide_mmas(float (&)[128]) { sim::exchange(__func__, 0); }

// Shared memory is read only when the instruction is waited for: as late as the hardware may read it.
template <int kRows>
void wide_mma(float (&sums)[128], const u32 (&tall)[4], SharedMatrix wide) {
  require_shared(wide.start, 16);
  const auto lanes = sim::exchange(__func__, std::array<u32, 4>{tall[0], tall[1], tall[2], tall[3]});
  std::array<std::array<float, 16>, 2> rows;
  for (u32 n = 0; n < 32; ++n) {
    const u32 half = n / 16, k = n % 16;
    rows[half][k] = as_float(lanes[thread() / 4 * 4 + k % 8 / 2][k / 8 * 2 + half] >> k % 2 * 16 << 16);
  }
  sim::current->started.push_back([=, &sums] {
    for (u32 n = 0; n < kRows; ++n) {
      const u16* b = wide.row(n / 8 * 8 + thread() % 4 * 2 + n / 2 % 2, n % 2);
      for (u32 k = 0; k < 8; ++k) sums[n / 2] += rows[n / 4 % 2][n % 2 * 8 + k] * as_float(b[k] << 16);
    }
  });
}

inline void commit_wide_mmas() { sim::current->committed.push_back(std::exchange(sim::current->started, {})); }

template <int kCommitsLeftRunning>
void wait_for_wide_mmas(float (&)[128]) {
  for (auto& groups = sim::current->committed; groups.size() > kCommitsLeftRunning; groups.erase(groups.begin())) {
    for (const auto& instruction : groups.front()) instruction();
  }
}

template <int kWords>
void load_constant(u32 (&w)[kWords], const void* from) {
  require_aligned(from, sizeof w);
  std::memcpy(w, from, sizeof w);
}

template <int kWords>
void load_relaxed(u32 (&w)[kWords], const u32* from) {
  load_constant(w, from);
  sim::yield();
}

// Only single words are atomic, so others may see a vector half written.
template <int kWords>
void store_relaxed(u32* to, const u32 (&w)[kWords]) {
  require_aligned(to, sizeof w);
  for (int n = 0; n < kWords; ++n) to[n] = w[n], sim::yield();
}

inline void load_streaming(u32 (&w)[4], const void* from) { load_constant(w, from); }

inline u32 load_acquire(const u32* from) {
  sim::yield();
  return *static_cast<const volatile u32*>(from);
}

inline void increment_release(u32* counter) { ++*counter; }
inline u32 increment_acquire_release(u32* counter) { return (*counter)++; }

template <int kWords>
void load_system(u32 (&w)[kWords], const u32* from) {
  load_relaxed(w, from);
}

// Among several GPUs, the words land late and in any order, unless a fence on their own GPU comes first.
template <int kWords>
void store_system(u32* to, const u32 (&w)[kWords]) {
  if (sim::stores.size() == 1) return store_relaxed(to, w);
  require_aligned(to, sizeof w);
  for (int n = 0; n < kWords; ++n) sim::stores[sim::current->block->rank].push_back({to + n, w[n]});
}

inline u32 load_system_acquire(const u32* from) { return load_acquire(from); }
inline void fence_system() { sim::land_all_stores(sim::stores[sim::current->block->rank]); }
inline u32 load_shared_acquire(const u32* from) { return load_acquire(from); }
inline void store_shared_relaxed(u32* to, u32 value) { *to = value; }
inline void store_shared_release(u32* to, u32 value) { *to = value; }

struct __attribute__((may_alias)) Barrier {
  unsigned char arrivals, missing, phase;
  u32 bytes;

  void complete_if_done() {
    if (missing == 0 && bytes == 0) missing = arrivals, phase ^= 1;
  }
};

inline void barrier_init(u64* barrier, u32 arrivals) {
  *reinterpret_cast<Barrier*>(barrier) = {(unsigned char)arrivals, (unsigned char)arrivals, 0, 0};
}

inline void barrier_arrive(u64* barrier) {
  Barrier& state = *reinterpret_cast<Barrier*>(barrier);
  sim::require(state.missing-- > 0, "too many arrivals at a barrier");
  state.complete_if_done();
}

inline bool barrier_passed(u64* barrier, u32 parity) {
  sim::yield();
  return reinterpret_cast<Barrier*>(barrier)->phase != parity;
}

inline bool barrier_passed_already(u64* barrier, u32 parity) { return barrier_passed(barrier, parity); }

inline void fence_global_before_copies() {}
inline void fence_shared_before_copies() {}

inline void barrier_expect(u64* barrier, u32 bytes) {
  reinterpret_cast<Barrier*>(barrier)->bytes += bytes;
  barrier_arrive(barrier);
}

// The source is read at once and the target spoilt at once: the worst that the copy engine may do.
inline void start_bulk_copy(void* to, const void* from, u32 bytes, u64* barrier, bool) {
  require_shared(to, bytes);
  require_aligned(from, 16);
  sim::require(bytes > 0 && bytes % 16 == 0, "a copy of a bad size");
  Barrier* state = reinterpret_cast<Barrier*>(barrier);
  std::memset(to, 0xff, bytes);
  const char* source = static_cast<const char*>(from);
  sim::copies.push_back({sim::current, [=, data = std::vector<char>(source, source + bytes)] {
                           std::memcpy(to, data.data(), bytes);
                           state->bytes -= bytes;
                           state->complete_if_done();
                         }});
}

inline void start_16_byte_copy(void* to, const void* from, bool) {
  require_shared(to, 16);
  require_aligned(from, 16);
  sim::current->small_copies.push_back({to, *static_cast<const std::array<char, 16>*>(from)});
  std::memset(to, 0xff, 16);
}

inline void barrier_arrive_after_copies(u64* barrier) {
  sim::copies.push_back({sim::current, [=, small_copies = std::exchange(sim::current->small_copies, {})] {
                           for (const auto& [to, data] : small_copies) std::memcpy(to, data.data(), 16);
                           barrier_arrive(barrier);
                         }});
}

inline void wait_for_16_byte_copies() {
  const auto is_own = [](const sim::Copy& copy) { return copy.thread == sim::current; };
  while (std::ranges::any_of(sim::copies, is_own)) sim::yield();
}

}  // namespace ptx
