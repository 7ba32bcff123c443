// A warp takes one row. Lane l holds its columns l, l + 32, l + 64 and l + 96.
#include "kernels/rounding.h"

#include "kernels/blocks/launch.cuh"
#include "kernels/blocks/tile_dot.cuh"

namespace yue2 {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(32 * kWarps) round_kernel(const GroupRounding p) {
  const int row = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  await_inputs();
  if (row >= p.rows) return;
  const size_t first = size_t(row) * kGroup + lane;
  const float step = p.steps[row], inverse = 1 / fmaxf(step, 1e-30f);
  float v[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) v[i] = p.values[first + 32 * i];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float own_code = 0, own_error = 0;
#pragma unroll 4
    for (int k = 0; k < 32; ++k) {
      const float value = __shfl_sync(kWholeWarp, v[i], k);
      const float code = fminf(fmaxf(floorf(value * inverse), -8), 7);
      const float error = value - (code + 0.5f) * step;
      if (k == lane) own_code = code, own_error = error;
#pragma unroll
      for (int j = i; j < 4; ++j) v[j] -= error * p.feedback[(32 * i + k) * kGroup + 32 * j + lane];
    }
    p.codes[first + 32 * i] = own_code;
    p.errors[first + 32 * i] = own_error;
  }
}

}  // namespace

cudaError_t round_group(const GroupRounding& group, cudaStream_t stream) {
  return launch(round_kernel, {unsigned(ceil_div(group.rows, kWarps)), 32 * kWarps}, stream, group);
}

}  // namespace yue2
