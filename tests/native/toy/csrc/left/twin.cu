#include "launching.cuh"

static __global__ void left_kernel(int* out) { *out = 1; }

static Op own_op("left", [] {
  left_kernel<<<1, 1>>>(nullptr);
  return last_launch();
});
static Op shared_op("left_shared", [] { return launch_shared<1>(); });
