// The instructions of ptx.cuh on fibers, following the PTX ISA's description of each.
#include "ptx.cuh"

#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "fibers.h"

namespace ptx {

u32 thread() { return sim::current->index; }
u32 block() { return sim::current->block->index; }
char* shared_memory() { return sim::current->block->shared.get(); }

// Now and then the clock leaps by more than a second, as when another process has had the GPU.
u32 nanoseconds() { return sim::current->nanoseconds += sim::random() % 4096 == 0 ? 1500000000 : 0; }
void sleep(u32) { sim::yield(); }

static u32 to_bf16(float value) {
  return value != value ? 0x7fff : (as_bits(value) + 0x7fff + (as_bits(value) >> 16 & 1)) >> 16;
}

u32 to_bf16x2(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
u16 to_f16(float value) { return std::bit_cast<u16>(_Float16(value)); }
float from_f16(u16 bits) { return std::bit_cast<_Float16>(bits); }
u32 multiply_add_bf16x2(u32 a, u32 b, u32 c) {
  const auto half = [=](u32 shift) {
    const auto number = [=](u32 pair) { return as_float(pair >> shift << 16); };
    return std::fma(number(a), number(b), number(c));  // exact in FP32 for the codes and scales that it gets
  };
  return to_bf16x2(half(0), half(16));
}

float exp2(float x) { return std::exp2(x); }
float log2(float x) { return std::log2(x); }
float divide(float x, float y) { return x / y; }
float rsqrt(float x) { return 1 / std::sqrt(x); }
float sin_near_zero(float x) { return std::abs(x) < 7 ? std::sin(x) : NAN; }
float cos_near_zero(float x) { return std::abs(x) < 7 ? std::cos(x) : NAN; }

void sync_warp() { sim::exchange(__func__, 0); }
void sync_block() { sim::meet(sim::current->block->whole, sim::current->block->warps.size() * 32); }

void sync_first(u32 threads) { sim::meet(sim::current->block->first_threads, threads); }

float shuffle(float value, u32 lane) { return sim::exchange(__func__, value)[lane]; }
float shuffle_xor(float value, u32 mask) { return sim::exchange(__func__, value)[thread() ^ mask]; }

u32 warp_max(u32 value) {
  const auto values = sim::exchange(__func__, value);
  for (u32 lane = 0; lane < 32; ++lane) value = std::max(value, values[lane]);
  return value;
}

u32 warp_sum(u32 value) {
  const auto values = sim::exchange(__func__, value);
  u32 sum = 0;
  for (u32 lane = 0; lane < 32; ++lane) sum += values[lane];
  return sum;
}

static void require_aligned(const void* address, u32 bytes) {
  sim::require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "a misaligned access");
}

static void require_shared(const void* address, u32 bytes) {
  const uintptr_t offset = static_cast<const char*>(address) - shared_memory();
  sim::require(offset % 16 == 0 && offset <= sim::current->block->shared_bytes - bytes, "a bad shared address");
}

void load_shared(u32* four_words, const void* from) {
  require_shared(from, 16);
  std::memcpy(four_words, from, 16);
}

static void load_either_way(u32 (&m)[4], const void* row, bool transposed) {
  require_shared(row, 16);
  const auto rows = sim::exchange(__func__, static_cast<const u16*>(row));
  const u32 r = thread() % 32 / 4, c = thread() % 4 * 2;
  for (u32 n = 0; n < 4; ++n) {
    m[n] = transposed ? rows[8 * n + c][r] | u32(rows[8 * n + c + 1][r]) << 16
                      : rows[8 * n + r][c] | u32(rows[8 * n + r][c + 1]) << 16;
  }
}

void load_matrices(u32 (&m)[4], const void* row) { load_either_way(m, row, false); }
void load_matrices_transposed(u32 (&m)[4], const void* row) { load_either_way(m, row, true); }

void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const auto lanes = sim::exchange(__func__, std::array<u32, 6>{a[0], a[1], a[2], a[3], b0, b1});
  for (u32 n = 0; n < 4; ++n) {
    const u32 row = thread() % 32 / 4, column = thread() % 4 * 2 + n % 2;
    for (u32 k = 0; k < 16; k += 2) {
      const u32 x = lanes[row * 4 + k % 8 / 2][k / 8 * 2 + n / 2], y = lanes[column * 4 + k % 8 / 2][4 + k / 8];
      c[n] += as_float(x << 16) * as_float(y << 16) + as_float(x & 0xffff0000) * as_float(y & 0xffff0000);
    }
  }
}

// One row of the block in that row and column of blocks. The swizzle mixes bits of the address in shared memory.
static const u16* row_of(SharedMatrix matrix, u32 block_row, u32 block_column, u32 row) {
  u32 at = matrix.start - shared_memory() + matrix.offset + block_row * matrix.row_stride;
  at += block_column * matrix.column_stride + row * (matrix.is_swizzled ? 64 : 16);
  return reinterpret_cast<const u16*>(shared_memory() + (matrix.is_swizzled ? at ^ (at >> 3 & 0x30) : at));
}

void begin_wide_mmas() { sim::exchange(__func__, 0); }

// A thread's two rows of operand A.
using TallRows = std::array<std::array<float, 16>, 2>;

static void multiply_wide(float* sums, const TallRows& rows, SharedMatrix wide, u32 wide_rows, Wide mode) {
  for (u32 n = 0; n < wide_rows; ++n) {
    const u32 row = thread() % 4 * 2 + n / 2 % 2;
    const u16* first = row_of(wide, n / 8, n % 2, mode == Wide::kAddTransposed ? 0 : row);
    if (mode == Wide::kSet && n % 2 == 0) sums[n / 2] = 0;
    for (u32 k = 0; k < 8; ++k) {
      const u16 b = mode == Wide::kAddTransposed ? first[8 * k + row] : first[k];
      sums[n / 2] += rows[n / 4 % 2][n % 2 * 8 + k] * as_float(b << 16);
    }
  }
}

// Shared memory is read only when the instruction is waited for: as late as the hardware may read it.
void start_wide_mma(float* sums, const u32 (&tall)[4], SharedMatrix wide, u32 wide_rows, Wide mode) {
  require_shared(wide.start, 16);
  const auto lanes = sim::exchange(__func__, std::array<u32, 4>{tall[0], tall[1], tall[2], tall[3]});
  TallRows rows;
  for (u32 n = 0; n < 32; ++n) {
    const u32 half = n / 16, k = n % 16;
    rows[half][k] = as_float(lanes[thread() / 4 * 4 + k % 8 / 2][k / 8 * 2 + half] >> k % 2 * 16 << 16);
  }
  sim::current->started.push_back([=] { multiply_wide(sums, rows, wide, wide_rows, mode); });
}

void start_wide_mma(float* sums, SharedMatrix tall, SharedMatrix wide, u32 wide_rows) {
  require_shared(tall.start, 16), require_shared(wide.start, 16);
  sim::current->started.push_back([=] {
    TallRows rows;
    for (u32 n = 0; n < 32; ++n) {
      const u16* row = row_of(tall, thread() / 32 % 4 * 2 + n / 16, n / 8 % 2, thread() % 32 / 4);
      rows[n / 16][n % 16] = as_float(row[n % 8] << 16);
    }
    multiply_wide(sums, rows, wide, wide_rows, Wide::kAdd);
  });
}

void commit_wide_mmas() { sim::current->committed.push_back(std::exchange(sim::current->started, {})); }

void finish_wide_mmas(u32 commits_left_running) {
  for (auto& groups = sim::current->committed; groups.size() > commits_left_running; groups.erase(groups.begin())) {
    for (const auto& instruction : groups.front()) instruction();
  }
}

void load_constant_words(u32* words, u32 count, const void* from) {
  require_aligned(from, 4 * count);
  std::memcpy(words, from, 4 * count);
}

void load_words(u32* words, u32 count, const u32* from) {
  load_constant_words(words, count, from);
  sim::yield();
}

// Only single words are atomic, so others may see a vector half written.
void store_words(u32* to, const u32* words, u32 count) {
  require_aligned(to, 4 * count);
  for (u32 n = 0; n < count; ++n) to[n] = words[n], sim::yield();
}

void store_half_relaxed(u16* to, u16 half) { *to = half, sim::yield(); }

void load_streaming(u32 (&w)[4], const void* from) { load_constant(w, from); }

u32 load_acquire(const u32* from) {
  sim::yield();
  return *static_cast<const volatile u32*>(from);
}

void increment_release(u32* counter) { ++*counter; }
u32 increment_acquire_release(u32* counter) { return (*counter)++; }

// Among several GPUs, the words land late and in any order, unless a fence on their own GPU comes first.
void store_system_words(u32* to, const u32* words, u32 count) {
  if (sim::stores.size() == 1) return store_words(to, words, count);
  require_aligned(to, 4 * count);
  for (u32 n = 0; n < count; ++n) sim::stores[sim::current->block->rank].push_back({to + n, words[n]});
}

u32 load_system_acquire(const u32* from) { return load_acquire(from); }
void fence_system() { sim::land_all_stores(sim::stores[sim::current->block->rank]); }
u32 load_shared_acquire(const u32* from) { return load_acquire(from); }
u32 add_shared(u32* counter, u32 amount) { return (*counter += amount) - amount; }
void store_shared_relaxed(u32* to, u32 value) { *to = value; }
void store_shared_release(u32* to, u32 value) { *to = value; }

struct __attribute__((may_alias)) Barrier {
  unsigned char arrivals, missing, phase;
  u32 bytes;

  void complete_if_done() {
    if (missing == 0 && bytes == 0) missing = arrivals, phase ^= 1;
  }
};

void barrier_init(u64* barrier, u32 arrivals) {
  *reinterpret_cast<Barrier*>(barrier) = {(unsigned char)arrivals, (unsigned char)arrivals, 0, 0};
}

void barrier_arrive(u64* barrier) {
  Barrier& state = *reinterpret_cast<Barrier*>(barrier);
  sim::require(state.missing-- > 0, "too many arrivals at a barrier");
  state.complete_if_done();
}

bool barrier_passed(u64* barrier, u32 parity) {
  sim::yield();
  return reinterpret_cast<Barrier*>(barrier)->phase != parity;
}

bool barrier_passed_already(u64* barrier, u32 parity) { return barrier_passed(barrier, parity); }

void fence_global_before_copies() {}
void fence_shared_before_copies() {}

void barrier_expect(u64* barrier, u32 bytes) {
  reinterpret_cast<Barrier*>(barrier)->bytes += bytes;
  barrier_arrive(barrier);
}

// The source is read at once and the target spoilt at once: the worst that the copy engine may do.
static void copy_into(const sim::Block* block, void* to, const void* from, u32 bytes, u64* barrier) {
  require_aligned(from, 16);
  sim::require(bytes > 0 && bytes % 16 == 0, "a copy of a bad size");
  Barrier* state = reinterpret_cast<Barrier*>(barrier);
  std::memset(to, 0xff, bytes);
  const char* source = static_cast<const char*>(from);
  const auto land = [=, data = std::vector<char>(source, source + bytes)] {
    std::memcpy(to, data.data(), bytes);
    state->bytes -= bytes;
    state->complete_if_done();
  };
  sim::copies.push_back({sim::current, land, block});
}

void start_bulk_copy(void* to, const void* from, u32 bytes, u64* barrier, bool) {
  require_shared(to, bytes);
  copy_into(sim::current->block, to, from, bytes, barrier);
}

static sim::Block* member_of_cluster(u32 member) { return sim::current->block - block() % 2 + member; }

template <class T>
static T* in_member(T* pointer, u32 member) {
  sim::require(member_of_cluster(member)->unfinished > 0, "a block reaches into one that has exited");
  return reinterpret_cast<T*>(member_of_cluster(member)->shared.get() + ((char*)pointer - shared_memory()));
}

// A kernel calls it at its start and at its end.
void sync_cluster() {
  const u32 awaited = ++sim::current->cluster_arrivals * sim::current->block->warps.size() * 32;
  ++sim::current->block->cluster_arrivals;
  while (member_of_cluster(0)->cluster_arrivals < awaited || member_of_cluster(1)->cluster_arrivals < awaited) {
    sim::yield();
  }
}

void barrier_arrive_in(u32 member, u64* barrier) { barrier_arrive(in_member(barrier, member)); }
void store_relaxed_in(u32 member, u32* to, u32 value) { *in_member(to, member) = value; }

void start_multicast(void* to, const void* from, u32 bytes, u64* barrier) {
  require_shared(to, bytes);
  for (u32 member = 0; member < 2; ++member) {
    copy_into(member_of_cluster(member), in_member(to, member), from, bytes, in_member(barrier, member));
  }
}

void start_16_byte_copy(void* to, const void* from, bool) {
  require_shared(to, 16);
  require_aligned(from, 16);
  sim::current->small_copies.push_back({to, *static_cast<const std::array<char, 16>*>(from)});
  std::memset(to, 0xff, 16);
}

void barrier_arrive_after_copies(u64* barrier) {
  sim::copies.push_back({sim::current, [=, small_copies = std::exchange(sim::current->small_copies, {})] {
                           for (const auto& [to, data] : small_copies) std::memcpy(to, data.data(), 16);
                           barrier_arrive(barrier);
                         }});
}

void wait_for_16_byte_copies() {
  const auto is_own = [](const sim::Copy& copy) { return copy.thread == sim::current; };
  while (std::ranges::any_of(sim::copies, is_own)) sim::yield();
}

}  // namespace ptx
