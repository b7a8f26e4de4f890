// What the simulator, which is compiled once, needs from each artifact's generated source.
#pragma once

struct Kernel {
  const char* name;
  unsigned argument_bytes;
  void (*run)(const void* argument);
};

// It ends with one that has no name.
extern const Kernel kKernels[];
