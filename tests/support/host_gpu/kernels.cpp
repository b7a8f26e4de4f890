// An artifact's generated source, and the list of its kernels.
#include "kernels.h"

#include "kernel.cu"

template <class Argument, void (*kFunction)(Argument)>
static void run(const void* argument) {
  kFunction(*static_cast<const Argument*>(argument));
}

template <class Argument>
static Argument argument_of(void (*)(Argument));

#define KERNEL(name) {#name, sizeof argument_of(name), run<decltype(argument_of(name)), name>}

// Weak, because not every artifact has them.
[[gnu::weak]] void mpkc_single(Launch), mpkc_batch(Launch), mpkc_prefill(Launch), mpkc_catch_up(Launch),
    mpkc_pack(PackJob), mpkc_random_columns(RandomColumnsJob), mpkc_count(CountJob), mpkc_compress(CompressJob),
    mpkc_mark_spills(SpillsJob), mpkc_move_spills(SpillsJob);

const Kernel kKernels[] = {KERNEL(mpkc_single),
                           KERNEL(mpkc_batch),
                           KERNEL(mpkc_prefill),
                           KERNEL(mpkc_catch_up),
                           KERNEL(mpkc_pack),
                           KERNEL(mpkc_random),
                           KERNEL(mpkc_read),
                           KERNEL(mpkc_count),
                           KERNEL(mpkc_compress),
                           KERNEL(mpkc_quantize),
                           KERNEL(mpkc_pack_codes),
                           KERNEL(mpkc_random_columns),
                           KERNEL(mpkc_gather),
                           KERNEL(mpkc_check),
                           KERNEL(mpkc_mark_spills),
                           KERNEL(mpkc_move_spills),
                           {}};
