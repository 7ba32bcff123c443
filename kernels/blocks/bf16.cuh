// BF16 arithmetic with PyTorch's rounding points, eight values at a time.
#pragma once

#include <cuda_bf16.h>

#include "kernels/types.h"

namespace yue2 {

constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline float widen(Bf16 bits) { return __uint_as_float(uint32_t(bits) << 16); }
__device__ inline Bf16 narrow(float v) { return __bfloat16_as_ushort(__float2bfloat16_rn(v)); }

struct Eight {
  float v[8];

  __device__ float& operator[](int i) { return v[i]; }
  __device__ float operator[](int i) const { return v[i]; }
};

__device__ inline float2 widen_pair(uint32_t bits) {
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
}

__device__ inline Eight widen(uint4 bits) {
  const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
  Eight out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = widen_pair(words[i]);
    out[2 * i] = pair.x, out[2 * i + 1] = pair.y;
  }
  return out;
}

__device__ inline uint32_t narrow_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// Rounds as storing to BF16 would.
__device__ inline float bf(float v) { return __uint_as_float(narrow_pair(0, v)); }

__device__ inline uint4 narrow(const Eight& x) {
  return {narrow_pair(x[0], x[1]), narrow_pair(x[2], x[3]), narrow_pair(x[4], x[5]),
          narrow_pair(x[6], x[7])};
}

__device__ inline uint4 load_bits(const void* address) {
  return *static_cast<const uint4*>(address);
}
__device__ inline Eight load(const Bf16* address) { return widen(load_bits(address)); }
__device__ inline Eight load(const float* address) {
  const float4 a = *reinterpret_cast<const float4*>(address);
  const float4 b = *reinterpret_cast<const float4*>(address + 4);
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ inline void store(Bf16* address, uint4 bits) {
  *reinterpret_cast<uint4*>(address) = bits;
}
__device__ inline void store(Bf16* address, const Eight& x) { store(address, narrow(x)); }
__device__ inline void store(float* address, const Eight& x) {
  *reinterpret_cast<float4*>(address) = {x[0], x[1], x[2], x[3]};
  *reinterpret_cast<float4*>(address + 4) = {x[4], x[5], x[6], x[7]};
}

// Applies an operation on pairs of BF16 values to eight of them.
template <class Operation>
__device__ inline uint4 by_pairs(uint4 a, uint4 b, Operation operation) {
  const auto pair = [&](uint32_t x, uint32_t y) {
    const __nv_bfloat162 result =
        operation(reinterpret_cast<__nv_bfloat162&>(x), reinterpret_cast<__nv_bfloat162&>(y));
    return reinterpret_cast<const uint32_t&>(result);
  };
  return {pair(a.x, b.x), pair(a.y, b.y), pair(a.z, b.z), pair(a.w, b.w)};
}

// Each rounds its result to BF16, and is never fused with the other.
__device__ inline uint4 add(uint4 a, uint4 b) {
  return by_pairs(a, b, [](auto x, auto y) { return __hadd2_rn(x, y); });
}
__device__ inline uint4 multiply(uint4 a, uint4 b) {
  return by_pairs(a, b, [](auto x, auto y) { return __hmul2_rn(x, y); });
}

// For results that need not have PyTorch's bits.
__device__ inline float fast_silu(float v) { return __fdividef(v, 1 + __expf(-v)); }

__device__ inline float swiglu(float gate, float up) {
  return bf(bf(gate / (1.0f + expf(-gate))) * up);
}

__device__ inline Eight swiglu(Eight gate, const Eight& up) {
#pragma unroll
  for (int i = 0; i < 8; ++i) gate[i] = swiglu(gate[i], up[i]);
  return gate;
}

__device__ inline float sum_of_squares(const Eight& x, float sum = 0) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

// A halving tree over each aligned run of kLanes lanes. Every lane gets the total.
template <int kLanes = 32>
__device__ inline float lane_sum(float v) {
#pragma unroll
  for (int stride = kLanes / 2; stride > 0; stride /= 2) {
    v += __shfl_xor_sync(kWholeWarp, v, stride);
  }
  return v;
}

// The same tree over eight values.
__device__ inline float tree_sum(const Eight& x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

}  // namespace yue2
