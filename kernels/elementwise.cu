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
  const Eight scale = load(gamma + column);
  const uint4 bits = load_bits(x[row] + column);
  Eight v = widen(addend.data ? add(bits, load_bits(addend[row] + column)) : bits);
  if constexpr (kWidth == kHeadDim) {
    v = normalize_head(v, scale, eps);
  } else {
    __shared__ alignas(16) float warp_squares[kThreads / 32];
    const float squares = lane_sum(sum_of_squares(v));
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
  const Eight v = rotate(load(x[row] + column), load(cos + angle), load(sin + angle));
  if (wanted < rows) store(out + int64_t(row) * kHeadDim + column, v);
}

__global__ void swiglu_kernel(Rows gate_up, int width, Bf16* out) {
  const int row = blockIdx.x, column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  await_inputs();
  if (column >= width) return;
  const Bf16* gate = gate_up[row] + column;
  store(out + int64_t(row) * width + column, swiglu(load(gate), load(gate + width)));
}

__global__ void qkv_decode_kernel(QkvDecode p, Bf16* q) {
  const int row = blockIdx.x, all_heads = p.heads + 2 * p.kv_heads;
  const int wanted = blockIdx.y * kHeadsPerBlock + threadIdx.x / kHeadLanes;
  const int head = min(wanted, all_heads - 1), column = threadIdx.x % kHeadLanes * 8;
  const int angle = row * kAngles + column % kAngles;
  await_inputs();
  const int64_t position = p.positions[row];
  const Eight raw = load(p.qkv[row] + head * kHeadDim + column);
  const Eight gamma = load((head < p.heads ? p.q_gamma : p.k_gamma) + column);
  const Eight rotated =
      rotate(normalize_head(raw, gamma, p.eps), load(p.cos + angle), load(p.sin + angle));
  if (wanted >= all_heads) return;
  if (head < p.heads) {
    store(q + (row * p.heads + head) * kHeadDim + column, rotated);
  } else if (position >= 0 && position < p.capacity) {
    const bool is_key = head < p.heads + p.kv_heads;
    const int64_t slot = (int64_t(row) * p.capacity + position) * p.kv_heads;
    const int64_t at = (slot + (head - p.heads) % p.kv_heads) * kHeadDim + column;
    store((is_key ? p.keys : p.values) + at, is_key ? rotated : raw);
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
  const dim3 blocks(step.batch, ceil_div(step.heads + 2 * step.kv_heads, kHeadsPerBlock));
  return launch(qkv_decode_kernel, {blocks, kThreads}, stream, step, q);
}

}  // namespace yue2
