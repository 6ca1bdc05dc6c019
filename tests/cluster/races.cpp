// Runs the probes on host threads, for ThreadSanitizer.
#include "../host/launch.hpp"
#include "probes.cu"

int main() {
  for (u32 size : {1, 2, 4}) {
    for (HostKernel kernel : {ring, early_return, relay, reduce, tiles}) {
      for (u32 count : {8, 3}) {
        u32 input[256] = {}, output[256] = {}, counter = 0;
        Probe probe{input, output, &counter, count, 0};
        run_kernel(kernel, 2 * size, 4, &probe, size);
        if (counter) return 1;
      }
    }
  }
}
