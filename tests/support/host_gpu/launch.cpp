// The simulator: all of the library that Python launches, but for the artifact's own kernels.
#include "kernels.h"
#include "ptx.cpp"

static std::function<void()> find(const std::string& name, const char* argument, u32 size) {
  for (const Kernel* kernel = kKernels; kernel->name; ++kernel) {
    if (kernel->name != name || kernel->argument_bytes != size) continue;
    // The copy is aligned for any type.
    return [run = kernel->run, copy = std::vector<char>(argument, argument + size)] { run(copy.data()); };
  }
  return nullptr;
}

// `arguments` has one for each of the ranks that run together. Returns what went wrong, or an empty string.
extern "C" const char* launch(const char* kernel, u32 blocks, u32 threads, u32 shared_bytes, const char* arguments,
                              u32 argument_bytes, u32 ranks, u32 late_rank, u32 seed) {
  sim::bodies.clear();
  for (u32 rank = 0; rank < ranks; ++rank)
    sim::bodies.push_back(find(kernel, arguments + rank * argument_bytes, argument_bytes));
  if (!sim::bodies[0]) return "no kernel has this name and size of argument";
  sim::failure.clear();
  sim::random.seed(seed);
  const auto run_alone = std::string(kernel) == "mpkc_compress" ? sim::run_warp_by_warp : sim::run_one_by_one;
  shared_bytes ? sim::run_together(blocks, threads, shared_bytes, late_rank) : run_alone(blocks, threads);
  return sim::failure.c_str();
}
