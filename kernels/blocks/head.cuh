// The RMS norm and RoPE of one attention head. Sixteen lanes hold a head, eight values each.
#pragma once

#include "kernels/blocks/bf16.cuh"

namespace yue2 {

constexpr int kHeadLanes = kHeadDim / 8;

// bf(bf(x * bf(r)) * gamma), with r = rsqrt(mean(x^2) + eps).
__device__ inline uint4 normalize(uint4 x, uint4 gamma, float mean_square, float eps) {
  const float r = rsqrtf(mean_square + eps);
  const uint32_t both = narrow_pair(r, r);
  return multiply(multiply(x, {both, both, both, both}), gamma);
}

__device__ inline uint4 normalize_head(uint4 x, uint4 gamma, float eps) {
  return normalize(x, gamma, lane_sum<kHeadLanes>(sum_of_squares(widen(x))) / kHeadDim, eps);
}

// Rotate-half RoPE. `cos` and `sin` are this lane's angles, from 8 * (lane % 8) on, in BF16. Each
// product and the sum are rounded to BF16.
__device__ inline uint4 rotate(uint4 x, uint4 cos, uint4 sin) {
  const uint32_t signs = threadIdx.x % kHeadLanes < kHeadLanes / 2 ? 0x80008000 : 0;
  const auto other = [&](uint32_t pair) {
    return __shfl_xor_sync(kWholeWarp, pair, kHeadLanes / 2) ^ signs;
  };
  return add(multiply(x, cos), multiply({other(x.x), other(x.y), other(x.z), other(x.w)}, sin));
}

}  // namespace yue2
