// Stands in for the device library's ptx.cuh. Every kernel of the tests compiles this, so it includes no standard
// header and leaves the work to ptx.cpp, which is compiled once.
#pragma once

#define MPKC_INLINE inline
#define MPKC_INLINE_LAMBDA
#define MPKC_CALLED
#define MPKC_TABLE const
#define MPKC_EXPORTED_TABLE
#define MPKC_KERNEL(threads) void
#define MPKC_IN_PAIRS

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// CUDA has these built in.
extern "C" {
float floorf(float) noexcept;
float erff(float) noexcept, fabsf(float) noexcept, logf(float) noexcept, rintf(float) noexcept, tanhf(float) noexcept;
float log1pf(float) noexcept;
float fmaxf(float, float) noexcept, fminf(float, float) noexcept, fmaf(float, float, float) noexcept;
}

namespace ptx {

struct SharedMatrix {
  const char* start;
  u32 column_stride, row_stride, offset = 0;
  bool is_swizzled = false;

  static SharedMatrix swizzled(const char* start, u32 offset) { return {start, 16, 512, offset, true}; }
};

enum class Wide { kAdd, kSet, kAddTransposed };

inline u32 opaque(u32 value) { return value; }
inline u32 unhoisted(u32 value) { return value; }
inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline u32 mask_and_join(u32 value, u32 mask, u32 other) { return (value & mask) | other; }
inline u32 count_bits(u64 bits) { return __builtin_popcountll(bits); }
inline u32 low_half_twice(u32 word) { return (word & 0xffff) * 0x10001; }
inline u32 high_half_twice(u32 word) { return (word >> 16) * 0x10001; }
inline void add_relaxed(u32* to, u32 amount) { *to += amount; }
inline void set_bits_relaxed(u32* to, u32 bits) { *to |= bits; }

inline u32 pick_bytes(u32 first, u32 second, u32 choice) {
  u32 word = 0;
  for (u32 n = 0; n < 4; ++n) word |= ((first | u64(second) << 32) >> (choice >> 4 * n & 7) * 8 & 255) << 8 * n;
  return word;
}

inline u32 smaller_halves(u32 a, u32 b) { return (u16(a) < u16(b) ? u16(a) : u16(b)) | ((a < b ? a : b) & 0xffff0000); }

u32 thread();
u32 block();
inline bool elect() { return thread() % 32 == 0; }
char* shared_memory();
u32 nanoseconds();
void sleep(u32);
u32 to_bf16x2(float low, float high);
u16 to_f16(float value);
float from_f16(u16 bits);
u32 multiply_add_bf16x2(u32 a, u32 b, u32 c);
float exp2(float x);
float log2(float x);
float divide(float x, float y);
float rsqrt(float x);
float sin_near_zero(float x);
float cos_near_zero(float x);
void sync_warp();
void sync_block();
void sync_first(u32 threads);
float shuffle(float value, u32 lane);
float shuffle_xor(float value, u32 mask);
u32 warp_max(u32 value);
u32 warp_sum(u32 value);
void load_shared(u32* four_words, const void* from);
void load_matrices(u32 (&m)[4], const void* row);
void load_matrices_transposed(u32 (&m)[4], const void* row);
void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1);
void begin_wide_mmas();
void start_wide_mma(float* sums, const u32 (&tall)[4], SharedMatrix wide, u32 wide_rows, Wide mode);
void start_wide_mma(float* sums, SharedMatrix tall, SharedMatrix wide, u32 wide_rows);
void commit_wide_mmas();
void finish_wide_mmas(u32 commits_left_running);
void load_constant_words(u32* words, u32 count, const void* from);
void load_words(u32* words, u32 count, const u32* from);
void store_words(u32* to, const u32* words, u32 count);
void store_half_relaxed(u16* to, u16 half);
void load_streaming(u32 (&w)[4], const void* from);
u32 load_acquire(const u32* from);
void increment_release(u32* counter);
u32 increment_acquire_release(u32* counter);
void store_system_words(u32* to, const u32* words, u32 count);
u32 load_system_acquire(const u32* from);
void fence_system();
u32 load_shared_acquire(const u32* from);
u32 add_shared(u32* counter, u32 amount);
void store_shared_relaxed(u32* to, u32 value);
void store_shared_release(u32* to, u32 value);
void barrier_init(u64* barrier, u32 arrivals);
void barrier_arrive(u64* barrier);
bool barrier_passed(u64* barrier, u32 parity);
bool barrier_passed_already(u64* barrier, u32 parity);
void fence_global_before_copies();
void fence_shared_before_copies();
void barrier_expect(u64* barrier, u32 bytes);
void start_bulk_copy(void* to, const void* from, u32 bytes, u64* barrier, bool);
void start_16_byte_copy(void* to, const void* from, bool);
void barrier_arrive_after_copies(u64* barrier);
void wait_for_16_byte_copies();
void sync_cluster();
void barrier_arrive_in(u32 member, u64* barrier);
void store_relaxed_in(u32 member, u32* to, u32 value);
void start_multicast(void* to, const void* from, u32 bytes, u64* barrier);

template <int kThreads>
void sync_first_threads() {
  sync_first(kThreads);
}

template <int kRegisters>
void shrink_registers() {}

template <int kRegisters>
void grow_registers() {}

template <int kRows>
void pin(float*) {}

template <int kRows, Wide kMode = Wide::kAdd>
void wide_mma(float* sums, const u32 (&tall)[4], SharedMatrix wide) {
  start_wide_mma(sums, tall, wide, kRows, kMode);
}

template <int kRows>
void wide_mma(float* sums, SharedMatrix tall, SharedMatrix wide) {
  start_wide_mma(sums, tall, wide, kRows);
}

template <int kCommitsLeftRunning>
void wait_for_wide_mmas() {
  finish_wide_mmas(kCommitsLeftRunning);
}

template <int kWords>
void load_constant(u32 (&w)[kWords], const void* from) {
  load_constant_words(w, kWords, from);
}

template <int kWords>
void load_relaxed(u32 (&w)[kWords], const u32* from) {
  load_words(w, kWords, from);
}

template <int kWords>
void load_system(u32 (&w)[kWords], const u32* from) {
  load_words(w, kWords, from);
}

template <int kWords>
void store_relaxed(u32* to, const u32 (&w)[kWords]) {
  store_words(to, w, kWords);
}

template <int kWords>
void store_system(u32* to, const u32 (&w)[kWords]) {
  store_system_words(to, w, kWords);
}

}  // namespace ptx
