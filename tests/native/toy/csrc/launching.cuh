#include "ops.h"

// From the stand-in for CUDA's runtime.
extern "C" int last_launch();

template <int N>
__global__ void shared_kernel(int* out) {
  *out = N;
}

template <int N>
__attribute__((noinline)) int launch_shared() {
  shared_kernel<N><<<1, 1>>>(nullptr);
  return last_launch();
}
