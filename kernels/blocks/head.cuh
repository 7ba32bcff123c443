// The RMS norm and RoPE of one attention head. Sixteen lanes hold a head, eight values each.
#pragma once

#include "kernels/blocks/bf16.cuh"

namespace yue2 {

constexpr int kHeadLanes = kHeadDim / 8;

// bf(bf(x * bf(r)) * gamma), with r = rsqrt(mean(x^2) + eps).
__device__ inline Eight normalize(Eight x, const Eight& gamma, float mean_square, float eps) {
  const float r = bf(rsqrtf(mean_square + eps));
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = bf(bf(x[i] * r) * gamma[i]);
  return x;
}

__device__ inline Eight normalize_head(const Eight& x, const Eight& gamma, float eps) {
  return normalize(x, gamma, lane_sum<kHeadLanes>(sum_of_squares(x)) / kHeadDim, eps);
}

// Rotate-half RoPE. `cos` and `sin` are this lane's angles, from 8 * (lane % 8) on. They, each
// product and the sum are rounded to BF16.
__device__ inline Eight rotate(Eight x, const Eight& cos, const Eight& sin) {
  const float sign = threadIdx.x % kHeadLanes < kHeadLanes / 2 ? -1.0f : 1.0f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float other = __shfl_xor_sync(kWholeWarp, x[i], kHeadLanes / 2);
    x[i] = bf(bf(x[i] * bf(cos[i])) + sign * bf(other * bf(sin[i])));
  }
  return x;
}

}  // namespace yue2
