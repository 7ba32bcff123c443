// Each thread holds eight neighbouring values. Threads past the end repeat the last row, so
// that shuffles see whole warps, and store nothing.
#include "kernels/elementwise.h"

#include "kernels/blocks/head.cuh"
#include "kernels/blocks/launch.cuh"

namespace yue2 {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadsPerBlock = kThreads / kHeadLanes;
constexpr int kAngles = kHeadDim / 2;

template <int kWidth>
__global__ void rmsnorm_kernel(Rows x, Rows addend, const Bf16* gamma, float eps, int rows,
                               Bf16* out) {
  constexpr int kRowThreads = kWidth / 8;
  const int wanted = (blockIdx.x * kThreads + threadIdx.x) / kRowThreads;
  const int row = min(wanted, rows - 1), column = threadIdx.x % kRowThreads * 8;
  await_inputs();
  const uint4 scale = load_bits(gamma + column);
  const uint4 bits = load_bits(x[row] + column);
  uint4 v = addend.data ? add(bits, load_bits(addend[row] + column)) : bits;
  if constexpr (kWidth == kHeadDim) {
    v = normalize_head(v, scale, eps);
  } else {
    __shared__ alignas(16) float warp_squares[kThreads / 32];
    const float squares = lane_sum(sum_of_squares(widen(v)));
    if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = squares;
    __syncthreads();
    v = normalize(v, scale, tree_sum(load(warp_squares)) / kWidth, eps);
  }
  if (wanted < rows) store(out + int64_t(row) * kWidth + column, v);
}

__global__ void rope_kernel(Rows x, const float* cos, const float* sin, int rows, int heads,
                            Bf16* out) {
  const int wanted = blockIdx.x * kHeadsPerBlock + threadIdx.x / kHeadLanes;
  const int row = min(wanted, rows - 1), column = threadIdx.x % kHeadLanes * 8;
  const int angle = row / heads * kAngles + column % kAngles;
  await_inputs();
  const uint4 v =
      rotate(load_bits(x[row] + column), narrow(load(cos + angle)), narrow(load(sin + angle)));
  if (wanted < rows) store(out + int64_t(row) * kHeadDim + column, v);
}

__global__ void swiglu_kernel(Rows gate_up, int width, Bf16* out) {
  const int row = blockIdx.x, column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  await_inputs();
  if (column >= width) return;
  const Bf16* gate = gate_up[row] + column;
  store(out + int64_t(row) * width + column, swiglu(load(gate), load(gate + width)));
}

// A thread takes the same columns of several heads, so that it reads and rounds the angles once.
constexpr int kHeadsPerThread = 2;

__global__ void qkv_decode_kernel(QkvDecode p, Bf16* q) {
  const int row = blockIdx.x, all_heads = p.heads + 2 * p.kv_heads;
  const int first = (blockIdx.y * kHeadsPerBlock + threadIdx.x / kHeadLanes) * kHeadsPerThread;
  const int column = threadIdx.x % kHeadLanes * 8, angle = row * kAngles + column % kAngles;
  await_inputs();
  const int64_t position = p.positions[row];
  const Bf16* heads = p.qkv[row] + column;
  uint4 raw[kHeadsPerThread];
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    raw[i] = load_bits(heads + min(first + i, all_heads - 1) * kHeadDim);
  }
  const uint4 cos = narrow(load(p.cos + angle)), sin = narrow(load(p.sin + angle));
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    const int head = first + i;
    const uint4 gamma = load_bits((head < p.heads ? p.q_gamma : p.k_gamma) + column);
    const uint4 rotated = rotate(normalize_head(raw[i], gamma, p.eps), cos, sin);
    if (head < p.heads) {
      store(q + (row * p.heads + head) * kHeadDim + column, rotated);
    } else if (head < all_heads && position >= 0 && position < p.capacity) {
      const bool is_key = head < p.heads + p.kv_heads;
      const int kv_head = head - p.heads - (is_key ? 0 : p.kv_heads);
      const int64_t slot = (int64_t(row) * p.capacity + position) * p.kv_heads + kv_head;
      store((is_key ? p.keys : p.values) + slot * kHeadDim + column, is_key ? rotated : raw[i]);
    }
  }
}

}  // namespace

cudaError_t rmsnorm(Rows x, Rows addend, const Bf16* gamma, float eps, int rows, int width,
                    Bf16* out, cudaStream_t stream) {
  const auto kernel = width == kHeadDim ? rmsnorm_kernel<kHeadDim> : rmsnorm_kernel<8 * kThreads>;
  const unsigned blocks = ceil_div(rows, 8 * kThreads / width);
  return launch(kernel, {blocks, kThreads}, stream, x, addend, gamma, eps, rows, out);
}

cudaError_t rope(Rows x, const float* cos, const float* sin, int rows, int heads, Bf16* out,
                 cudaStream_t stream) {
  const unsigned blocks = ceil_div(rows, kHeadsPerBlock);
  return launch(rope_kernel, {blocks, kThreads}, stream, x, cos, sin, rows, heads, out);
}

cudaError_t swiglu(Rows gate_up, int rows, int width, Bf16* out, cudaStream_t stream) {
  const dim3 blocks(rows, ceil_div(width, 8 * kThreads));
  return launch(swiglu_kernel, {blocks, kThreads}, stream, gate_up, width, out);
}

cudaError_t qkv_decode(const QkvDecode& step, Bf16* q, cudaStream_t stream) {
  const dim3 blocks(step.batch,
                    ceil_div(step.heads + 2 * step.kv_heads, kHeadsPerBlock * kHeadsPerThread));
  return launch(qkv_decode_kernel, {blocks, kThreads}, stream, step, q);
}

}  // namespace yue2
