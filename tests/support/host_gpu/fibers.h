// The threads of one GPU or several as fibers on one CPU thread. A seeded generator decides which warp runs next, and
// when copies and stores to other GPUs land.
#pragma once
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

// Saves the callee-saved registers of the System V x86-64 ABI. swapcontext would make a system call each time.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .text
  .type switch_stack, @function
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace sim {

struct Gate {
  uint32_t arrived = 0, opened = 0;
};

struct Warp {
  Gate gate;
  const char* operation = nullptr;
  uint64_t offers[2][32][6];  // alternating, so that one meeting is enough for an exchange
};

struct Block {
  uint32_t rank, index;
  std::unique_ptr<char[]> shared;
  uint32_t shared_bytes;
  Gate whole, first_threads;
  std::vector<Warp> warps;
  uint32_t unfinished = 0, cluster_arrivals = 0;  // a thread that has exited counts as having arrived twice
};

struct Thread {
  Block* block;
  uint32_t index;
  void* stack_pointer = nullptr;
  std::unique_ptr<char[]> stack;
  const Gate* gate = nullptr;
  uint32_t gate_opened = 0, nanoseconds = 0, cluster_arrivals = 0;
  bool finished = false;
  std::vector<std::function<void()>> started;  // asynchronous instructions
  std::vector<std::vector<std::function<void()>>> committed;
  std::vector<std::pair<void*, std::array<char, 16>>> small_copies;  // that no barrier tracks yet

  bool runnable() const { return !finished && (!gate || gate->opened != gate_opened); }
};

struct Copy {
  Thread* thread;
  std::function<void()> land;
  const Block* target = thread->block;
};

struct Store {
  uint32_t* to;
  uint32_t word;
};

inline Thread* current;
inline void* scheduler;
inline std::vector<std::function<void()>> bodies;  // for each rank
inline std::vector<std::vector<Store>> stores;     // on their way from each rank, if there are several
inline std::vector<Copy> copies;
inline std::mt19937 random;
inline std::string failure;

inline void yield() {
  current->nanoseconds += 400;
  switch_stack(&current->stack_pointer, scheduler);
}

inline void require(bool condition, const char* problem) {
  if (condition) return;
  failure = std::string(problem) + " in block " + std::to_string(current->block->index) + ", thread " +
            std::to_string(current->index);
  if (current->stack) yield();
}

inline void meet(Gate& gate, uint32_t threads) {
  current->gate = &gate, current->gate_opened = gate.opened;
  if (++gate.arrived == threads) gate.arrived = 0, ++gate.opened;
  yield();
  current->gate = nullptr;
}

// Every lane offers a value and gets to see those of all the others.
template <class T>
struct Offers {
  const uint64_t (*of)[6];

  T operator[](uint32_t lane) const {
    T value;
    std::memcpy(&value, of[lane % 32], sizeof value);
    return value;
  }
};

template <class T>
Offers<T> exchange(const char* operation, const T& mine) {
  Warp& warp = current->block->warps[current->index / 32];
  static_assert(sizeof mine <= sizeof warp.offers[0][0]);
  if (warp.gate.arrived == 0) warp.operation = operation;
  require(warp.operation == operation, "lanes meet in different operations");
  auto* offers = warp.offers[warp.gate.opened % 2];
  std::memcpy(offers[current->index % 32], &mine, sizeof mine);
  meet(warp.gate, 32);
  return {offers};
}

inline void start_thread() {
  bodies[current->block->rank]();
  current->finished = true;
  current->block->cluster_arrivals += 2 - current->cluster_arrivals;
  yield();
}

inline void prepare_stack(Thread& thread) {
  constexpr size_t kStackBytes = 64 << 10;
  if (!thread.stack) thread.stack.reset(new char[kStackBytes]);
  void** top = reinterpret_cast<void**>(thread.stack.get() + kStackBytes);
  top[-2] = reinterpret_cast<void*>(start_thread);
  thread.stack_pointer = top - 8;
}

inline void land_a_copy() {
  std::swap(copies[random() % copies.size()], copies.back());
  copies.back().land();
  copies.pop_back();
}

inline void land_a_store(std::vector<Store>& of_rank) {
  std::swap(of_rank[random() % of_rank.size()], of_rank.back());
  *static_cast<volatile uint32_t*>(of_rank.back().to) = of_rank.back().word;
  of_rank.pop_back();
}

inline void land_all_stores(std::vector<Store>& of_rank) {
  while (!of_rank.empty()) land_a_store(of_rank);
}

// `late_rank` starts late and then gets a quarter of the turns of the others.
inline void run_together(uint32_t blocks_of_rank, uint32_t threads, uint32_t shared_bytes, uint32_t late_rank) {
  const uint32_t blocks = blocks_of_rank * bodies.size();
  std::vector<Block> grid(blocks);
  std::vector<Thread> all(blocks * threads);
  stores.assign(bodies.size(), {});
  for (uint32_t b = 0; b < blocks; ++b) {
    grid[b] = {b / blocks_of_rank, b % blocks_of_rank, std::unique_ptr<char[]>(new char[shared_bytes]), shared_bytes};
    grid[b].warps.resize(threads / 32), grid[b].unfinished = threads;
    std::memset(grid[b].shared.get(), 0xff, shared_bytes);  // NaN, in every format
    for (uint32_t t = 0; t < threads; ++t) {
      all[b * threads + t] = {&grid[b], t};
      prepare_stack(all[b * threads + t]);
    }
  }
  copies.clear();
  std::vector<uint32_t> warps(all.size() / 32);
  for (uint32_t w = 0; w < warps.size(); ++w) warps[w] = w;
  uint32_t slow_block = 0;
  for (size_t left = all.size(), round = 0, rounds_without_tasks = 0; left > 0; ++round) {
    bool tasks_are_done = true;
    for (uint32_t b = 0; b < blocks; ++b) tasks_are_done &= all[b * threads].finished;
    if (tasks_are_done && ++rounds_without_tasks > 100000) {
      failure = "a thread waits for ever after the tasks have ended";
      return;
    }
    std::shuffle(warps.begin(), warps.end(), random);
    if (random() % 256 == 0) slow_block = random() % blocks;
    bool anyone_can_run = false;
    for (uint32_t w : warps) {
      const uint32_t block = w * 32 / threads;
      const bool is_late = grid[block].rank == late_rank;
      const bool lags = (is_late && round < 300) || ((is_late || block == slow_block) && random() % 4 != 0);
      for (uint32_t turns = 1 + random() % 4, first = random(); turns > 0; --turns) {
        for (uint32_t lane = 0; lane < 32; ++lane) {
          current = &all[w * 32 + (first + lane) % 32];
          if (!current->runnable()) continue;
          anyone_can_run = true;
          if (lags) continue;
          switch_stack(&scheduler, current->stack_pointer);
          left -= current->finished;
          if (current->finished && --grid[block].unfinished == 0) {
            for (const Copy& copy : copies) {
              if (copy.target == current->block) failure = "a block exits while a copy into it is under way";
            }
          }
          if (!failure.empty()) return;
        }
      }
      if (random() % 16 == 0) {
        for (size_t n = (copies.size() + 15) / 16; n > 0; --n) land_a_copy();
      }
    }
    for (auto& of_rank : stores) {
      for (size_t n = (of_rank.size() + random() % 64) / 64; n > 0; --n) land_a_store(of_rank);
    }
    if (!anyone_can_run) {
      failure = "threads wait at barriers that others never reach";
      return;
    }
  }
  for (auto& of_rank : stores) land_all_stores(of_rank);
}

// For kernels whose threads never meet.
inline void run_one_by_one(uint32_t blocks, uint32_t threads) {
  Block block{};
  Thread thread{&block};
  current = &thread;
  for (block.index = 0; block.index < blocks; ++block.index) {
    for (thread.index = 0; thread.index < threads; ++thread.index) bodies[0]();
  }
}

// For kernels whose threads meet only within their warp.
inline void run_warp_by_warp(uint32_t blocks, uint32_t threads) {
  Block block{};
  block.warps.resize(threads / 32);
  std::vector<Thread> lanes(32);
  for (uint32_t warp = 0; warp < blocks * threads / 32; ++warp) {
    block.index = warp * 32 / threads;
    for (uint32_t lane = 0; lane < 32; ++lane) {
      lanes[lane] = {&block, warp * 32 % threads + lane, nullptr, std::move(lanes[lane].stack)};
      prepare_stack(lanes[lane]);
    }
    for (uint32_t left = 32; left > 0;) {
      if (std::none_of(lanes.begin(), lanes.end(), std::mem_fn(&Thread::runnable))) failure = "lanes wait for ever";
      for (Thread& lane : lanes) {
        if (!failure.empty()) return;
        if (!(current = &lane)->runnable()) continue;
        switch_stack(&scheduler, lane.stack_pointer);
        left -= lane.finished;
      }
    }
  }
}

}  // namespace sim
