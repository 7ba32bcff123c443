#include "kernels/w8a8.h"

#include "kernels/blocks/bf16.cuh"
#include "kernels/blocks/int8_dot.cuh"
#include "kernels/blocks/launch.cuh"

namespace yue2 {
namespace {

constexpr int kQuantizerThreads = 256;
// A block reads 16 rows of 2048 bytes in one go, which is a contiguous run of memory.
constexpr int kProductWarps = 4;
constexpr int kUnroll = 8;
constexpr int kWarpColumns = kUnroll * kInt8WidthStep;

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

// One block a tile of 16 weight rows, whose columns its warps split. Rows past the end repeat
// the last, and are not stored.
__global__ void __launch_bounds__(32 * kProductWarps)
    w8a8_kernel(Int8Rows input, Int8Rows weight, Bf16* out) {
  __shared__ int warp_sums[kProductWarps][kMaxRows][kTileRows];
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int width = weight.width, first = blockIdx.x * kTileRows;
  const auto weight_row = [&](int index) { return min(first + index, weight.rows - 1); };
  const int8_t* upper = weight.values + size_t(weight_row(g)) * width + 16 * t;
  const int8_t* lower = weight.values + size_t(weight_row(g + 8)) * width + 16 * t;
  const int8_t* activations = input.values + min(g, input.rows - 1) * width + 16 * t;
  await_inputs();
  const int index = threadIdx.x % kTileRows, row = threadIdx.x / kTileRows;
  const float scale = input.scales[min(row, input.rows - 1)] * weight.scales[weight_row(index)];
  TileSums sums;
  for (int start = warp * kWarpColumns; start < width; start += kProductWarps * kWarpColumns) {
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
  for (int i = 0; i < 4; ++i)
    warp_sums[warp][2 * t + i % 2][g + 8 * (i / 2)] = sums.v[i / 2][i % 2];
  __syncthreads();
  static_assert(32 * kProductWarps == kMaxRows * kTileRows, "each thread finishes one output");
  int sum = 0;
  for (const auto& part : warp_sums) sum += part[row][index];
  if (row < input.rows && first + index < weight.rows) {
    out[size_t(row) * weight.rows + first + index] = narrow(float(sum) * scale);
  }
}

}  // namespace

cudaError_t quantize_int8(Rows x, Int8Rows out, cudaStream_t stream) {
  return launch(quantize_int8_kernel, {unsigned(out.rows), kQuantizerThreads}, stream, x, out);
}

cudaError_t w8a8_gemv(Int8Rows input, Int8Rows weight, Bf16* out, cudaStream_t stream) {
  const unsigned blocks = ceil_div(weight.rows, kTileRows);
  return launch(w8a8_kernel, {blocks, 32 * kProductWarps}, stream, input, weight, out);
}

}  // namespace yue2
