#include "launching.cuh"

static __global__ void right_kernel(int* out) { *out = 1; }

static Op own_op("right", [] {
  right_kernel<<<1, 1>>>(nullptr);
  return last_launch();
});
static Op shared_op("right_shared", [] { return launch_shared<1>(); });
