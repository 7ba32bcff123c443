#include "kernels/w8a8.h"

#include "kernels/blocks/bf16.cuh"
#include "kernels/blocks/int8_dot.cuh"
#include "kernels/blocks/launch.cuh"

namespace yue2 {
namespace {

constexpr int kQuantizerThreads = 256;
// Small blocks spread a head's few thousand tiles evenly over the SMs.
constexpr int kProductWarps = 2;
// Eight steps keep 8 KB a warp in flight, which hides the latency of memory.
constexpr int kUnroll = 8;

// One block a row; each thread takes eight neighbouring values at a time.
__global__ void quantize_int8_kernel(Rows x, Int8Rows out) {
  __shared__ alignas(16) float warp_largest[kQuantizerThreads / 32];
  const Bf16* row = x[blockIdx.x];
  await_inputs();
  float largest = 1e-12f;
  for (int column = 8 * threadIdx.x; column < out.width; column += 8 * kQuantizerThreads) {
    const Eight v = load(row + column);
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(v[i]));
  }
  // Floats that are not negative order as their bits do.
  largest = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(largest)));
  if (threadIdx.x % 32 == 0) warp_largest[threadIdx.x / 32] = largest;
  __syncthreads();
  for (float other : warp_largest) largest = fmaxf(largest, other);
  const float scale = largest / 127.0f;
  if (threadIdx.x == 0) out.scales[blockIdx.x] = scale;
  for (int column = 8 * threadIdx.x; column < out.width; column += 8 * kQuantizerThreads) {
    const Eight v = load(row + column);
    uint64_t bytes = 0;
    for (int i = 0; i < 8; ++i) {
      bytes |= uint64_t(max(min(__float2int_rn(v[i] / scale), 127), -127) & 0xff) << 8 * i;
    }
    *reinterpret_cast<uint64_t*>(out.values + size_t(blockIdx.x) * out.width + column) = bytes;
  }
}

// One warp a tile of 16 weight rows. Rows past the end repeat the last, and are not stored.
__global__ void __launch_bounds__(32 * kProductWarps)
    w8a8_kernel(Int8Rows input, Int8Rows weight, Bf16* out) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, width = weight.width;
  const int first = (blockIdx.x * kProductWarps + threadIdx.x / 32) * kTileRows + g;
  const int features[2] = {min(first, weight.rows - 1), min(first + 8, weight.rows - 1)};
  const int8_t* upper = weight.values + size_t(features[0]) * width + 16 * t;
  const int8_t* lower = weight.values + size_t(features[1]) * width + 16 * t;
  const int8_t* activations = input.values + min(g, input.rows - 1) * width + 16 * t;
  if (t == 0) {
    const int first_steps = min(width, kUnroll * kInt8WidthStep);
    prefetch(upper, first_steps);
    prefetch(lower, first_steps);
  }
  await_inputs();
  const float scales[2] = {weight.scales[features[0]], weight.scales[features[1]]};
  TileSums sums;
  for (int start = 0; start < width; start += kUnroll * kInt8WidthStep) {
    uint4 u[kUnroll], l[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int column = min(start + i * kInt8WidthStep, width - kInt8WidthStep);
      u[i] = load_streaming(upper + column);
      l[i] = load_streaming(lower + column);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int column = start + i * kInt8WidthStep;
      const uint4 a = column < width ? load_bits(activations + column) : uint4{};
      sums.add({u[i].x, u[i].y}, {l[i].x, l[i].y}, {a.x, a.y});
      sums.add({u[i].z, u[i].w}, {l[i].z, l[i].w}, {a.z, a.w});
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2, row = 2 * t + i % 2;
    if (row >= input.rows || first + 8 * half >= weight.rows) continue;
    const float sum = sums.v[half][i % 2];
    out[size_t(row) * weight.rows + features[half]] = narrow(sum * (input.scales[row] * scales[half]));
  }
}

}  // namespace

cudaError_t quantize_int8(Rows x, Int8Rows out, cudaStream_t stream) {
  return launch(quantize_int8_kernel, {unsigned(out.rows), kQuantizerThreads}, stream, x, out);
}

cudaError_t w8a8_gemv(Int8Rows input, Int8Rows weight, Bf16* out, cudaStream_t stream) {
  const unsigned blocks = ceil_div(weight.rows, kProductWarps * kTileRows);
  return launch(w8a8_kernel, {blocks, 32 * kProductWarps}, stream, input, weight, out);
}

}  // namespace yue2
