#include "kernels/activations.h"

#include <cuda_fp8.h>

#include "kernels/blocks/bf16.cuh"
#include "kernels/blocks/launch.cuh"

namespace yue2 {
namespace {

constexpr int kThreads = 256;
constexpr int kSpan = 8 * kThreads;
constexpr float kLargestFp8 = 448;

// One block a row, which stays in FP32 registers. The norm's factor goes into the scale.
template <int kSpans>
__global__ void __launch_bounds__(kThreads) fp8_kernel(const __grid_constant__ Fp8Rows p) {
  __shared__ alignas(16) float warp_squares[kThreads / 32], warp_largest[kThreads / 32];
  const Bf16* row = p.x.at(blockIdx.x) + 8 * threadIdx.x;
  await_inputs();
  Eight v[kSpans];
  float squares = 0, largest = 1e-30f;
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    Eight& x = v[span] = load(row + span * kSpan);
    if (p.swiglu) {
      const Eight up = load(row + (kSpans + span) * kSpan);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = fast_silu(x[i]) * up[i];
    }
    if (p.gamma) {
      squares = sum_of_squares(x, squares);
      const Eight gamma = load(p.gamma + span * kSpan + 8 * threadIdx.x);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] *= gamma[i];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(x[i]));
  }
  squares = lane_sum(squares);
  largest = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(largest)));
  if (threadIdx.x % 32 == 0) {
    warp_squares[threadIdx.x / 32] = squares;
    warp_largest[threadIdx.x / 32] = largest;
  }
  __syncthreads();
  for (float other : warp_largest) largest = fmaxf(largest, other);
  if (threadIdx.x == 0) {
    const float norm = p.gamma ? rsqrtf(tree_sum(load(warp_squares)) / p.width + p.eps) : 1;
    p.scales[blockIdx.x] = largest / kLargestFp8 * norm;
  }
  const float gain = kLargestFp8 / largest;
  uint2* out = reinterpret_cast<uint2*>(p.values + size_t(blockIdx.x) * p.width) + threadIdx.x;
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    const auto four = [&](int at) {
      const float* x = v[span].v + at;
      return __nv_fp8x4_e4m3(float4{x[0] * gain, x[1] * gain, x[2] * gain, x[3] * gain}).__x;
    };
    out[span * kThreads] = {four(0), four(4)};
  }
}

// One block a row, and eight values a thread at a time.
template <bool kFp8>
__global__ void __launch_bounds__(kThreads) widen_kernel(const __grid_constant__ ByteMatrix p) {
  const size_t row = size_t(blockIdx.x) * p.width;
  await_inputs();
  const float scale = p.scales[blockIdx.x];
  for (int column = 8 * threadIdx.x; column < p.width; column += kSpan) {
    const uint64_t bytes = *reinterpret_cast<const uint64_t*>(p.values + row + column);
    Eight v;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      __nv_fp8_e4m3 number;
      number.__x = bytes >> 8 * i;
      v[i] = (kFp8 ? float(number) : float(int(int8_t(number.__x)))) * scale;
    }
    store(p.out + row + column, v);
  }
}

__global__ void snake_kernel(const __grid_constant__ Snake p) {
  const int64_t at = 4 * (int64_t(blockIdx.x) * kThreads + threadIdx.x);
  await_inputs();
  if (at >= p.count) return;
  struct alignas(16) Four {
    float v[4];
  };
  const auto four = [](const float* address) { return *reinterpret_cast<const Four*>(address); };
  const int channel = at % p.channels;
  const Four bias = four(p.bias + channel), residual = p.residual ? four(p.residual + at) : Four{};
  const Four alpha = four(p.alpha + channel), gain = four(p.gain + channel);
  Four x = four(p.x + at), out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    x.v[i] = x.v[i] + bias.v[i] + residual.v[i];
    const float sine = sinf(x.v[i] * alpha.v[i]);
    out.v[i] = fmaf(sine * sine, gain.v[i], x.v[i]);
  }
  *reinterpret_cast<Four*>(p.x + at) = x;
  *reinterpret_cast<Four*>(p.out + at) = out;
}

}  // namespace

cudaError_t quantize_fp8(const Fp8Rows& rows, cudaStream_t stream) {
  const auto kernel = rows.width == kSpan ? fp8_kernel<1> : fp8_kernel<3>;
  return launch(kernel, {unsigned(rows.rows), kThreads}, stream, rows);
}

cudaError_t widen_rows(const ByteMatrix& matrix, cudaStream_t stream) {
  const auto kernel = matrix.fp8 ? widen_kernel<true> : widen_kernel<false>;
  return launch(kernel, {unsigned(matrix.rows), kThreads}, stream, matrix);
}

cudaError_t snake(const Snake& snake, cudaStream_t stream) {
  const unsigned blocks = (snake.count / 4 + kThreads - 1) / kThreads;
  return launch(snake_kernel, {blocks, kThreads}, stream, snake);
}

}  // namespace yue2
