#include "ops.h"

extern "C" int last_launch();

template <int N>
__global__ void product(int* out);

static Op product_op("product", [] {
  void (*volatile kernel)(int*) = product<3>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 1000);
  kernel<<<1, 1>>>(nullptr);
  return last_launch();
});
