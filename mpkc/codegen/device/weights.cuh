// The kernels that the loader runs before the first launch. They travel in the cubin so that it needs no compiler.
#pragma once
#include "geometry.cuh"

enum class SourceType : u32 { kBF16, kF16, kF32 };

MPKC_INLINE float read_float(const void* source, SourceType type, u64 at) {
  const u16* halves = static_cast<const u16*>(source);
  return type == SourceType::kF32   ? static_cast<const float*>(source)[at]
         : type == SourceType::kF16 ? ptx::from_f16(halves[at])
                                    : ptx::as_float(u32(halves[at]) << 16);
}

struct PackJob {
  const void* source;  // [one row for each block, columns]
  char* target;
  alignas(8) SourceType type;
  alignas(8) u32 columns;
  alignas(8) u32 first_row;  // in the target
  u64 tile_stride;           // in bytes; 0 for the vector layout
};

MPKC_KERNEL(kThreads) mpkc_pack(const PackJob job) {
  const u32 row = job.first_row + ptx::block();
  for (u32 column = ptx::thread(); column < job.columns; column += kThreads) {
    const float value = read_float(job.source, job.type, u64(ptx::block()) * job.columns + column);
    if (job.tile_stride == 0) {
      reinterpret_cast<float*>(job.target)[u64(row) * job.columns + column] = value;
    } else {
      u16* tile = reinterpret_cast<u16*>(job.target + row / kTileRows * job.tile_stride);
      tile[blocked(row % kTileRows, column)] = u16(ptx::to_bf16x2(value, 0));
    }
  }
}

struct RandomJob {
  u16* target;
  u64 count;
  u64 first_counter;
  alignas(8) float mean;
};

constexpr u32 kRandomPerThread = 16;

// The same BF16 numbers as runtime_loader/weights/random.py, which explains them.
MPKC_INLINE u16 random_bf16(u64 counter, float mean) {
  u64 hash = counter * 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
  const int bytes = int(hash >> 56) + int(hash >> 48 & 255) + int(hash >> 40 & 255) + int(hash >> 32 & 255);
  return u16(ptx::to_bf16x2(mean + float(bytes - 510) / 8192, 0));
}

MPKC_KERNEL(kThreads) mpkc_random(const RandomJob job) {
  for (u32 round = 0; round < kRandomPerThread; ++round) {
    const u64 at = (u64(ptx::block()) * kRandomPerThread + round) * kThreads + ptx::thread();
    if (at >= job.count) return;
    job.target[at] = random_bf16(job.first_counter + at, job.mean);
  }
}

#if MPKC_RANKS > 1
// A rank's columns of a random tensor, one row for each block: `zeros`, and then `row.count` numbers.
struct RandomColumnsJob {
  RandomJob row;
  u64 zeros, tensor_columns;
};

MPKC_KERNEL(kThreads) mpkc_random_columns(const RandomColumnsJob job) {
  const u64 width = job.zeros + job.row.count, first = job.row.first_counter + ptx::block() * job.tensor_columns;
  for (u64 at = ptx::thread(); at < width; at += kThreads) {
    job.row.target[ptx::block() * width + at] = at < job.zeros ? 0 : random_bf16(first + at - job.zeros, job.row.mean);
  }
}
#endif

struct ReadJob {
  const char* source;
  u32* sink;
};

// Reads 32 KiB for each block and nothing else: its rate is the bandwidth behind every floor.
MPKC_KERNEL(512) mpkc_read(const ReadJob job) {
  u32 digest = 0;
#pragma unroll
  for (u32 round = 0; round < 4; ++round) {
    u32 words[4];
    ptx::load_streaming(words, job.source + ((u64(ptx::block()) * 4 + round) * 512 + ptx::thread()) * 16);
    digest ^= words[0] ^ words[1] ^ words[2] ^ words[3];
  }
  // The compiler cannot rule this out, so the loads stay.
  if (digest == 0x9e3779b9) *job.sink = digest;
}
