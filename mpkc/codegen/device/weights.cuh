// The kernels with which the loader writes weights. They travel in the cubin so that it needs no compiler.
// Their arguments are declared in runtime_loader/cuda/packing.py and staging.py.
#pragma once
#include "format.cuh"

// Packs every weight that is not quantized: a matrix as BF16 tiles, and a vector as FP32. A block takes one row.
MPKC_KERNEL(kThreads) mpkc_pack(const PackJob job) {
  const u32 row = job.first_row + ptx::block();
  for (u32 column = ptx::thread(); column < job.columns; column += kThreads) {
    const float value = read_source(job, ptx::block() * job.columns + column);
    if (job.tile_stride == 0) {
      reinterpret_cast<float*>(job.target)[row * job.columns + column] = value;
    } else {
      u16* tile = reinterpret_cast<u16*>(job.target + row / kTileRows * job.tile_stride);
      tile[blocked(row % kTileRows, column)] = u16(ptx::to_bf16x2(value, 0));
    }
  }
}

// MPKC_PACKERS lists the packers of the quantized formats whose headers were included, and a job names one of them.
template <class... Packers, class Visit>
MPKC_INLINE void with_packer(u32 index, Visit visit) {
  ((index-- == 0 ? visit(Packers{}) : void()), ...);
}

// Rounds floats to codes and scales, which `mpkc_pack_codes` then takes.
MPKC_KERNEL(kThreads) mpkc_quantize(const QuantizeJob job) {
  with_packer<MPKC_PACKERS>(job.packer, [&](auto packer) { packer.quantize(job); });
}

// Lays codes and scales out as strips.
MPKC_KERNEL(kThreads) mpkc_pack_codes(const CodesJob job) {
  with_packer<MPKC_PACKERS>(job.packer, [&](auto packer) { packer.pack(job); });
}

constexpr u32 kItemsPerThread = 16;

template <class Item>
MPKC_INLINE void gather_row(const GatherJob& job) {
  const u64 row = reinterpret_cast<u64>(job.source) + ptx::block() * job.row_stride, width = job.zeros + job.columns;
  Item* target = reinterpret_cast<Item*>(job.target) + ptx::block() * width;
  for (u64 at = ptx::thread(); at < width; at += kThreads) {
    target[at] = at < job.zeros ? 0 : *reinterpret_cast<const Item*>(row + (at - job.zeros) * job.column_stride);
  }
}

// Copies a matrix with any strides into the form that the other kernels read. A block takes one row.
MPKC_KERNEL(kThreads) mpkc_gather(const GatherJob job) {
  job.item_bytes == 2 ? gather_row<u16>(job) : gather_row<u32>(job);
}

// Finds NaN, and numbers beyond a limit.
MPKC_KERNEL(kThreads) mpkc_check(const CheckJob job) {
  bool fits = true;
#pragma unroll 4
  for (u32 round = 0; round < kItemsPerThread; ++round) {
    const u64 at = (u64(ptx::block()) * kItemsPerThread + round) * kThreads + ptx::thread();
    fits &= fabsf(read_source(job, at < job.count ? at : 0)) <= job.limit;
  }
  if (!fits) *job.misfit = 1;
}

// The same BF16 numbers as `random_tensor` in runtime_loader/weights/origins.py, which explains them.
MPKC_INLINE u16 random_bf16(u64 counter, float mean) {
  u64 hash = counter * 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
  const int bytes = int(hash >> 56) + int(hash >> 48 & 255) + int(hash >> 40 & 255) + int(hash >> 32 & 255);
  const float steps = bytes == 510 ? (float(u32(hash) & 0xffff) - 32767.5f) / 65536 : float(bytes - 510);
  return u16(ptx::to_bf16x2(mean + steps / 8192, 0));
}

MPKC_KERNEL(kThreads) mpkc_random(const RandomJob job) {
  for (u32 round = 0; round < kItemsPerThread; ++round) {
    const u64 at = (u64(ptx::block()) * kItemsPerThread + round) * kThreads + ptx::thread();
    if (at >= job.count) return;
    job.target[at] = random_bf16(job.first_counter + at, job.mean);
  }
}

#if MPKC_RANKS > 1
// Writes a rank's columns of a random tensor. A block takes one row: `zeros` zeros, and then `row.count` numbers.
MPKC_KERNEL(kThreads) mpkc_random_columns(const RandomColumnsJob job) {
  const u64 width = job.zeros + job.row.count, first = job.row.first_counter + ptx::block() * job.tensor_columns;
  for (u64 at = ptx::thread(); at < width; at += kThreads) {
    job.row.target[ptx::block() * width + at] = at < job.zeros ? 0 : random_bf16(first + at - job.zeros, job.row.mean);
  }
}
#endif

// Reads 32 KiB for each block and nothing else: its rate is the memory bandwidth that benchmarks compare with.
MPKC_KERNEL(512) mpkc_read(const ReadJob job) {
  u32 digest = 0;
#pragma unroll
  for (u32 round = 0; round < 4; ++round) {
    u32 words[4];
    ptx::load_streaming(words, job.source + ((u64(ptx::block()) * 4 + round) * 512 + ptx::thread()) * 16);
    digest ^= words[0] ^ words[1] ^ words[2] ^ words[3];
  }
  // The compiler cannot rule this store out, so it keeps the loads.
  if (digest == 0x9e3779b9) *job.sink = digest;
}
