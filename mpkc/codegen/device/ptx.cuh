// Everything that only a GPU can do. The other headers are plain C++ on top of this one.
#pragma once

#define MPKC_INLINE __device__ __forceinline__
#define MPKC_INLINE_LAMBDA __attribute__((always_inline))
#define MPKC_CALLED __device__ __noinline__
#define MPKC_TABLE __device__ const
#define MPKC_EXPORTED_TABLE __device__
#define MPKC_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define MPKC_IN_PAIRS __cluster_dims__(2, 1, 1)

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

namespace ptx {

// Keeps the compiler from working out what follows from `value` ahead of the loops around it, and holding that.
MPKC_INLINE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The compiler works out the addresses of all tasks before the first, and keeps them in some 70 registers. A GPU that
// can't move registers to the task warps has none to spare, and nor has the kernel with a drafter's programs.
#if MPKC_MOVABLE_REGISTERS && !(MPKC_DRAFTER && (!defined(MPKC_PART) || MPKC_PART == MPKC_DRAFTER_PART))
MPKC_INLINE u32 unhoisted(u32 value) { return value; }
#else
MPKC_INLINE u32 unhoisted(u32 value) { return opaque(value); }
#endif

MPKC_INLINE u32 thread() { return unhoisted(threadIdx.x); }
MPKC_INLINE u32 block() { return blockIdx.x; }

MPKC_INLINE char* shared_memory() {
  extern __shared__ __align__(512) char memory[];
  return memory;
}

MPKC_INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Wraps every 4.3 s.
MPKC_INLINE u32 nanoseconds() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now)::"memory");
  return now;
}

MPKC_INLINE void sleep(u32 nanoseconds) { __nanosleep(nanoseconds); }

// Numbers

MPKC_INLINE float as_float(u32 bits) { return __uint_as_float(bits); }
MPKC_INLINE u32 as_bits(float value) { return __float_as_uint(value); }

MPKC_INLINE u32 to_bf16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Hex digit n of `choice` numbers the byte of the two words that becomes byte n.
MPKC_INLINE u32 pick_bytes(u32 first, u32 second, u32 choice) { return __byte_perm(first, second, choice); }

MPKC_INLINE u16 to_f16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

MPKC_INLINE float from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// a b + c on two BF16 numbers each, rounded once. Subnormal numbers count.
MPKC_INLINE u32 multiply_add_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (value & mask) | other in one instruction. The compiler makes two of it when both are constants.
MPKC_INLINE u32 mask_and_join(u32 value, u32 mask, u32 other) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(other));
  return value;
}

MPKC_INLINE u32 count_bits(u64 bits) { return __popcll(bits); }

// The smaller of the low halves, and the smaller of the high ones.
MPKC_INLINE u32 smaller_halves(u32 a, u32 b) { return __vminu2(a, b); }

// ptxas folds these moves into the operand of a BF16 instruction. A `prmt` would stay an instruction of its own.
MPKC_INLINE u32 low_half_twice(u32 word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
  return word;
}

MPKC_INLINE u32 high_half_twice(u32 word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
  return word;
}

MPKC_INLINE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MPKC_INLINE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 ulp. IEEE division would call a subroutine.
MPKC_INLINE float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

MPKC_INLINE float rsqrt(float x) { return rsqrtf(x); }

// Accurate from -pi to pi only.
MPKC_INLINE float sin_near_zero(float x) { return __sinf(x); }
MPKC_INLINE float cos_near_zero(float x) { return __cosf(x); }

// Warps and blocks

MPKC_INLINE void sync_warp() { __syncwarp(); }
MPKC_INLINE void sync_block() { __syncthreads(); }

template <int kThreads>
MPKC_INLINE void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// True in one lane of the warp. Unlike a test of its number, this tells ptxas that the others do not follow, which
// saves a loop around every bulk copy. From sm_90 on.
MPKC_INLINE bool elect() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Four neighbouring warps change their registers for each thread, all at once. What some give up, others can take.
template <int kRegisters>
MPKC_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MPKC_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

MPKC_INLINE float shuffle(float value, u32 lane) { return __shfl_sync(~0u, value, lane); }
MPKC_INLINE float shuffle_xor(float value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
MPKC_INLINE u32 warp_sum(u32 value) { return __reduce_add_sync(~0u, value); }
MPKC_INLINE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }

// Tensor cores

// Four 8x8 matrices of 16-bit elements. Lane 8m + r names row r of matrix m.
MPKC_INLINE void load_matrices(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

MPKC_INLINE void load_matrices_transposed(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// c[16x8] += a[16x16] b[16x8], in BF16 with FP32 sums.
MPKC_INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// BF16 in 8x8 blocks in shared memory, with the bytes from a block to the next along the columns and along the rows.
struct SharedMatrix {
  const char* start;
  u32 column_stride, row_stride;
  u32 offset = 0;  // from `start`, in bytes. Matrices that differ only in this share the work on their descriptors
  bool is_swizzled = false;

  // Rows of 64 bytes instead of blocks, as `in_panel` has them. `start` is a multiple of 512.
  static MPKC_INLINE SharedMatrix swizzled(const char* start, u32 offset) { return {start, 16, 512, offset, true}; }

  MPKC_INLINE u64 descriptor() const {
    const u32 low = ((shared_address(start) & 0x3ffff) >> 4) + (offset >> 4) + (column_stride >> 4 << 16);
    return low | u64(row_stride >> 4) << 32 | u64(is_swizzled) << 63;
  }
};

// The sums of a `wgmma` with an N of `rows`, as the operands of an `asm` and as their names.
#define MPKC_4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define MPKC_16(n) MPKC_4(n), MPKC_4(n + 4), MPKC_4(n + 8), MPKC_4(n + 12)
#define MPKC_SUMS_32 MPKC_16(0)
#define MPKC_SUMS_64 MPKC_SUMS_32, MPKC_16(16)
#define MPKC_SUMS_128 MPKC_SUMS_64, MPKC_16(32), MPKC_16(48)
#define MPKC_SUMS_160 MPKC_SUMS_128, MPKC_16(64)
#define MPKC_SUMS_192 MPKC_SUMS_160, MPKC_16(80)
#define MPKC_SUMS_224 MPKC_SUMS_192, MPKC_16(96)
#define MPKC_SUMS_256 MPKC_SUMS_224, MPKC_16(112)
#define MPKC_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define MPKC_FIRST_30 MPKC_TEN() MPKC_TEN(1) MPKC_TEN(2)
#define MPKC_FIRST_60 MPKC_FIRST_30 MPKC_TEN(3) MPKC_TEN(4) MPKC_TEN(5)
#define MPKC_FIRST_90 MPKC_FIRST_60 MPKC_TEN(6) MPKC_TEN(7) MPKC_TEN(8)
#define MPKC_FIRST_110 MPKC_FIRST_90 MPKC_TEN(9) MPKC_TEN(10)
// Calls `use(N, the names of the sums, the numbers of the next five operands)`.
#define MPKC_FOR_EACH_N(use)                                                                         \
  use(32, MPKC_TEN() "%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20);                                 \
  use(64, MPKC_FIRST_30 "%30,%31", 32, 33, 34, 35, 36);                                              \
  use(128, MPKC_FIRST_60 "%60,%61,%62,%63", 64, 65, 66, 67, 68);                                     \
  use(160, MPKC_FIRST_60 MPKC_TEN(6) "%70,%71,%72,%73,%74,%75,%76,%77,%78,%79", 80, 81, 82, 83, 84); \
  use(192, MPKC_FIRST_90 "%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100);                            \
  use(224, MPKC_FIRST_110 "%110,%111", 112, 113, 114, 115, 116);                                     \
  use(256, MPKC_FIRST_110 MPKC_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127", 128, 129, 130, 131, 132)
#define MPKC_WGMMA(rows, names) "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.bf16.bf16 {" names "}, "

// Keeps the compiler from moving a use of the sums across the point where the hardware takes or returns them.
template <int kRows>
MPKC_INLINE void pin(float* sums) {
#define MPKC_PIN(rows, ...) \
  if constexpr (kRows == rows) asm volatile("" : MPKC_SUMS_##rows::"memory")
  MPKC_FOR_EACH_N(MPKC_PIN);
}

MPKC_INLINE void begin_wide_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// What a `wgmma` does with a[64x16] and b[kRows x 16]. The last takes a `b` whose blocks are each stored transposed.
enum class Wide { kAdd, kSet, kAddTransposed };

// Starts sums[64 x kRows] += a b^T on four neighbouring warps. Each has 16 rows of `a`, as for `mma`, and must leave
// those registers alone until it has waited for the instruction.
template <int kRows, Wide kMode = Wide::kAdd>
MPKC_INLINE void wide_mma(float* sums, const u32 (&a)[4], SharedMatrix b) {
#define MPKC_IN_MODE(mode, flags, rows, names, a0, a1, a2, a3, b0)                                   \
  if constexpr (kRows == rows && kMode == Wide::mode)                                                \
  asm volatile(MPKC_WGMMA(rows, names) "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b0 ", " flags ";" \
               : MPKC_SUMS_##rows                                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()))
#define MPKC_FROM_REGISTERS(...)                 \
  MPKC_IN_MODE(kAdd, "1, 1, 1, 0", __VA_ARGS__); \
  MPKC_IN_MODE(kSet, "0, 1, 1, 0", __VA_ARGS__); \
  MPKC_IN_MODE(kAddTransposed, "1, 1, 1, 1", __VA_ARGS__)
  MPKC_FOR_EACH_N(MPKC_FROM_REGISTERS);
}

// The same with all 64 rows of `a` in shared memory.
template <int kRows>
MPKC_INLINE void wide_mma(float* sums, SharedMatrix a, SharedMatrix b) {
#define MPKC_FROM_SHARED(rows, names, a0, b0, ...)                          \
  if constexpr (kRows == rows)                                              \
  asm volatile(MPKC_WGMMA(rows, names) "%" #a0 ", %" #b0 ", 1, 1, 1, 0, 0;" \
               : MPKC_SUMS_##rows                                           \
               : "l"(a.descriptor()), "l"(b.descriptor()))
  MPKC_FOR_EACH_N(MPKC_FROM_SHARED);
}

MPKC_INLINE void commit_wide_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kCommitsLeftRunning>
MPKC_INLINE void wait_for_wide_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kCommitsLeftRunning) : "memory");
}

// Global memory. "Relaxed" is at GPU scope: it goes to L2 and is atomic for each 32-bit word, but orders nothing.

template <int kWords>
MPKC_INLINE void load_relaxed(u32 (&w)[kWords], const u32* from) {
  if constexpr (kWords == 4) {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from)
                 : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("ld.relaxed.gpu.global.v2.u32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from) : "memory");
  } else {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(from) : "memory");
  }
}

template <int kWords>
MPKC_INLINE void store_relaxed(u32* to, const u32 (&w)[kWords]) {
  if constexpr (kWords == 4) {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                 "r"(w[3])
                 : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1,%2};" ::"l"(to), "r"(w[0]), "r"(w[1]) : "memory");
  } else {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(w[0]) : "memory");
  }
}

MPKC_INLINE void store_half_relaxed(u16* to, u16 half) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(to), "h"(half) : "memory");
}

MPKC_INLINE void add_relaxed(u32* to, u32 amount) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(to), "r"(amount) : "memory");
}

MPKC_INLINE void set_bits_relaxed(u32* to, u32 bits) {
  asm volatile("red.relaxed.gpu.global.or.b32 [%0], %1;" ::"l"(to), "r"(bits) : "memory");
}

// For memory that nothing writes during the launch. Volatile keeps the load ahead of the wait that hides it.
template <int kWords>
MPKC_INLINE void load_constant(u32 (&w)[kWords], const void* from) {
  if constexpr (kWords == 4) {
    asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
  } else if constexpr (kWords == 2) {
    asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  } else {
    asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(w[0]) : "l"(from));
  }
}

// For memory that is read once: the line is first to leave the caches.
MPKC_INLINE void load_streaming(u32 (&w)[4], const void* from) {
  asm("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from));
}

MPKC_INLINE u32 load_acquire(const u32* from) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

MPKC_INLINE void increment_release(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Returns the count before.
MPKC_INLINE u32 increment_acquire_release(u32* counter) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}

// System scope takes in the host and the other GPUs.

template <int kWords>
MPKC_INLINE void load_system(u32 (&w)[kWords], const u32* from) {
  if constexpr (kWords == 4) {
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from)
                 : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("ld.relaxed.sys.global.v2.u32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from) : "memory");
  } else {
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(from) : "memory");
  }
}

template <int kWords>
MPKC_INLINE void store_system(u32* to, const u32 (&w)[kWords]) {
  if constexpr (kWords == 4) {
    asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                 "r"(w[3])
                 : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("st.relaxed.sys.global.v2.u32 [%0], {%1,%2};" ::"l"(to), "r"(w[0]), "r"(w[1]) : "memory");
  } else {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(w[0]) : "memory");
  }
}

MPKC_INLINE u32 load_system_acquire(const u32* from) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

MPKC_INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Shared memory

MPKC_INLINE void load_shared(u32* four_words, const void* from) {
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(four_words[0]), "=r"(four_words[1]), "=r"(four_words[2]), "=r"(four_words[3])
               : "r"(shared_address(from))
               : "memory");
}

MPKC_INLINE u32 load_shared_acquire(const u32* from) {
  u32 value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(from)) : "memory");
  return value;
}

// Returns the count before.
MPKC_INLINE u32 add_shared(u32* counter, u32 amount) {
  u32 before;
  asm volatile("atom.shared.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "r"(shared_address(counter)), "r"(amount)
               : "memory");
  return before;
}

MPKC_INLINE void store_shared_relaxed(u32* to, u32 value) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(shared_address(to)), "r"(value) : "memory");
}

MPKC_INLINE void store_shared_release(u32* to, u32 value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(to)), "r"(value) : "memory");
}

MPKC_INLINE void barrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

MPKC_INLINE void barrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Whether the phase with this parity has completed. May sleep for a short while first. From sm_90 on.
MPKC_INLINE bool barrier_passed(u64* barrier, u32 parity) {
  u32 passed;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed)
               : "r"(shared_address(barrier)), "r"(parity)
               : "memory");
  return passed;
}

// The same, without sleeping.
MPKC_INLINE bool barrier_passed_already(u64* barrier, u32 parity) {
  u32 passed;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed)
               : "r"(shared_address(barrier)), "r"(parity)
               : "memory");
  return passed;
}

// Copies into shared memory. What is read once is marked as first to leave L2, which keeps the activations there.

MPKC_INLINE u64 eviction_policy(bool read_again) {
  u64 once, again;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(again));
  return read_again ? again : once;
}

// From sm_90 on it has no hint. With one, ptxas emits an illegal instruction if a warp shares a part of the address.
MPKC_INLINE void start_16_byte_copy(void* to, const void* from, bool read_again) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "l"(eviction_policy(read_again))
               : "memory");
#endif
}

// Arrives once the 16-byte copies that this thread has started have landed.
MPKC_INLINE void barrier_arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

MPKC_INLINE void wait_for_16_byte_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Order ordinary accesses, this thread's and those that it has acquired, before later bulk copies.
MPKC_INLINE void fence_global_before_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
MPKC_INLINE void fence_shared_before_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Arrives on `barrier`, whose phase then completes when bulk copies of this many bytes have landed.
MPKC_INLINE void barrier_expect(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// On sm_120, a target that may lie in another block of the cluster makes the copy a function call.
#if __CUDA_ARCH__ >= 1000
#define MPKC_COPY_TARGET "shared::cta"
#else
#define MPKC_COPY_TARGET "shared::cluster"
#endif

MPKC_INLINE void start_bulk_copy(void* to, const void* from, u32 bytes, u64* barrier, bool read_again) {
  const u64 policy = eviction_policy(read_again);
  asm volatile(
      "cp.async.bulk." MPKC_COPY_TARGET
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

// Clusters of two blocks, from sm_90 on. `member` is a block's number modulo 2, and the pointers are to this block's
// shared memory. Each stands for the same place in the member's.

MPKC_INLINE u32 in_member(const void* pointer, u32 member) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(member));
  return address;
}

// For the threads of both blocks that have not exited. It releases and acquires.
MPKC_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

MPKC_INLINE void barrier_arrive_in(u32 member, u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_member(barrier, member)) : "memory");
}

MPKC_INLINE void store_relaxed_in(u32 member, u32* to, u32 value) {
  asm volatile("st.relaxed.cluster.shared::cluster.u32 [%0], %1;" ::"r"(in_member(to, member)), "r"(value) : "memory");
}

// Into both blocks, and with both their barriers.
MPKC_INLINE void start_multicast(void* to, const void* from, u32 bytes, u64* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "h"(u16(3))
      : "memory");
}

}  // namespace ptx
