// The blocks of one KV head split its cache, and the last to finish merges their results in a
// fixed order. Sixteen lanes hold a position, and serve both query heads from one read of it.
// Scores and sums stay in FP32; only q, k and the result are rounded to BF16.
#include "kernels/attention.h"

#include <algorithm>

#include "kernels/blocks/head.cuh"
#include "kernels/blocks/launch.cuh"

namespace yue2 {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kGroups = kThreads / kHeadLanes;
// Positions that a group scores at once. It has as many more in flight.
constexpr int kBatch = 4;
constexpr int kOutputs = kHeadsPerKv * kHeadDim;
// Finite, so that an empty softmax merges as a weight of zero and not as NaN.
constexpr float kNoScore = -1e30f;
// 1 / sqrt(128), in base 2.
constexpr float kScoreScale = 0.08838834764831845f * 1.4426950408889634f;

// Unnormalized softmax sums of both query heads.
struct Partial {
  float sums[kOutputs];
  float largest[kHeadsPerKv];
  float total[kHeadsPerKv];
};
static_assert(kAttentionScratchFloats == 4 + kMaxSplits * sizeof(Partial) / sizeof(float));

struct Softmax {
  float largest = kNoScore, total = 0;
  Eight sums = {};

  // Turns scores into weights, and makes the sums so far comparable with them.
  template <int kCount>
  __device__ void weigh(float (&scores)[kCount]) {
    const float before = largest;
#pragma unroll
    for (float score : scores) largest = fmaxf(largest, score);
    const float shrink = exp2f(before - largest);
    total *= shrink;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] *= shrink;
#pragma unroll
    for (float& score : scores) total += score = exp2f(score - largest);
  }

  __device__ void merge_warp_halves() {
    const float both = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, kHeadLanes));
    const float shrink = exp2f(largest - both);
    const auto merged = [&](float v) {
      return v * shrink + __shfl_xor_sync(kWholeWarp, v * shrink, kHeadLanes);
    };
    largest = both;
    total = merged(total);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = merged(sums[i]);
  }
};

struct Merged {
  float sum = 0, largest = kNoScore, total = 0;
};

// Output `index` of up to kCount partials.
template <int kCount, class Read>
__device__ Merged merge(const Partial* partials, int count, int index, Read read) {
  const int head = index / kHeadDim;
  float largest[kCount], sums[kCount], totals[kCount];
  Merged out;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    largest[i] = i < count ? read(&partials[i].largest[head]) : kNoScore;
    sums[i] = i < count ? read(&partials[i].sums[index]) : 0;
    totals[i] = i < count ? read(&partials[i].total[head]) : 0;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) out.largest = fmaxf(out.largest, largest[i]);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float shrink = exp2f(largest[i] - out.largest);
    out.sum = fmaf(sums[i], shrink, out.sum);
    out.total = fmaf(totals[i], shrink, out.total);
  }
  return out;
}

// Every lane of the warp must call this. Positions from `live` on do not count, and hold zeros.
template <int kCount>
__device__ void accumulate(Softmax (&heads)[kHeadsPerKv], const Eight (&q)[kHeadsPerKv],
                           const uint4 (&keys)[kCount], const uint4 (&values)[kCount], int live) {
  float weights[kHeadsPerKv][kCount];
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const Eight key = widen(keys[n]);
#pragma unroll
    for (int h = 0; h < kHeadsPerKv; ++h) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) dot = fmaf(q[h][i], key[i], dot);
      dot = lane_sum<kHeadLanes>(dot);
      weights[h][n] = n < live ? dot * kScoreScale : 2 * kNoScore;
    }
  }
#pragma unroll
  for (int h = 0; h < kHeadsPerKv; ++h) heads[h].weigh(weights[h]);
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const Eight value = widen(values[n]);
#pragma unroll
    for (int h = 0; h < kHeadsPerKv; ++h) {
#pragma unroll
      for (int i = 0; i < 8; ++i) heads[h].sums[i] = fmaf(weights[h][n], value[i], heads[h].sums[i]);
    }
  }
}

struct Batch {
  uint4 keys[kBatch], values[kBatch];
};

__global__ void __launch_bounds__(kThreads, 2)
    attention_kernel(const __grid_constant__ QkvDecode p, float* scratch, Bf16* out) {
  __shared__ uint4 fresh[kHeadsPerKv + 2][kHeadLanes];  // This token's q, q, k and v.
  __shared__ alignas(16) Partial warps[kWarps];
  const int kv_head = blockIdx.x, split = blockIdx.y, splits = gridDim.y, row = blockIdx.z;
  const int thread = threadIdx.x, group = thread / kHeadLanes, lane = thread % kHeadLanes;
  const int stride = splits * kGroups * kBatch, slot_size = p.kv_heads * kHeadDim;
  const size_t base = size_t(row) * p.capacity * slot_size + kv_head * kHeadDim;
  Bf16* keys = p.keys + base;
  Bf16* values = p.values + base;

  release_next();
  // The position may still be the last token's, which is near enough for a prefetch.
  const int64_t guess = *static_cast<const volatile int64_t*>(p.positions + row);
  const int start = split * kGroups * kBatch;
  const int ahead = start + thread % (kGroups * kBatch) + thread / (kGroups * kBatch) * stride;
  if (ahead < min(guess, int64_t(p.capacity))) {
    prefetch(keys + size_t(ahead) * slot_size, kHeadDim * sizeof(Bf16));
    prefetch(values + size_t(ahead) * slot_size, kHeadDim * sizeof(Bf16));
  }
  await_inputs();

  const int64_t stated = p.positions[row];
  const bool is_fresh = group < kHeadsPerKv + 2;
  uint4 raw_bits, gamma_bits;
  Eight cos, sin;
  if (is_fresh) {
    const int head = group < kHeadsPerKv ? kHeadsPerKv * kv_head + group
                                         : p.heads + (group - kHeadsPerKv) * p.kv_heads + kv_head;
    const int angle = row * (kHeadDim / 2) + lane % (kHeadLanes / 2) * 8;
    raw_bits = load_bits(p.qkv[row] + head * kHeadDim + 8 * lane);
    gamma_bits = load_bits((group < kHeadsPerKv ? p.q_gamma : p.k_gamma) + 8 * lane);
    cos = load(p.cos + angle);
    sin = load(p.sin + angle);
  }
  const int length = max(min(stated, int64_t(p.capacity)), int64_t(0));
  const auto fetch = [&](int first) {
    Batch batch = {};
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int position = first + group * kBatch + n;
      if (position >= length) continue;
      batch.keys[n] = load_streaming(keys + size_t(position) * slot_size + 8 * lane);
      batch.values[n] = load_streaming(values + size_t(position) * slot_size + 8 * lane);
    }
    return batch;
  };
  Batch batch = fetch(start);
  if (is_fresh) {
    const Eight rotated = rotate(normalize_head(widen(raw_bits), widen(gamma_bits), p.eps), cos, sin);
    fresh[group][lane] = group == kHeadsPerKv + 1 ? raw_bits : narrow(rotated);
  }
  __syncthreads();

  const Eight q[kHeadsPerKv] = {widen(fresh[0][lane]), widen(fresh[1][lane])};
  Softmax heads[kHeadsPerKv];
  for (int first = start; first < length; first += stride) {
    const Batch next = fetch(first + stride);
    accumulate(heads, q, batch.keys, batch.values, length - first - group * kBatch);
    batch = next;
  }
  // The last split has the fewest positions, so it takes the new one.
  if (split == splits - 1 && thread < 32) {
    const uint4 key[1] = {fresh[kHeadsPerKv][lane]}, value[1] = {fresh[kHeadsPerKv + 1][lane]};
    accumulate(heads, q, key, value, group == 0);
    if (stated == length && length < p.capacity) {
      Bf16* slot = (group == 0 ? keys : values) + size_t(length) * slot_size;
      reinterpret_cast<uint4*>(slot)[lane] = group == 0 ? key[0] : value[0];
    }
  }
#pragma unroll
  for (int h = 0; h < kHeadsPerKv; ++h) {
    heads[h].merge_warp_halves();
    if (group % 2) continue;
    store(warps[thread / 32].sums + h * kHeadDim + 8 * lane, heads[h].sums);
    if (lane == 0) {
      warps[thread / 32].largest[h] = heads[h].largest;
      warps[thread / 32].total[h] = heads[h].total;
    }
  }
  __syncthreads();

  float* mine = scratch + (row * p.kv_heads + kv_head) * kAttentionScratchFloats;
  Partial* partials = reinterpret_cast<Partial*>(mine + 4);
  static_assert(kThreads == kOutputs, "each thread merges one output");
  const Merged block = merge<kWarps>(warps, kWarps, thread, [](const float* v) { return *v; });
  partials[split].sums[thread] = block.sum;
  if (thread % kHeadDim == 0) {
    partials[split].largest[thread / kHeadDim] = block.largest;
    partials[split].total[thread / kHeadDim] = block.total;
  }
  __syncthreads();
  unsigned finished = 0;
  if (thread == 0) {
    // The counter wraps to zero, ready for the next launch.
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(finished)
                 : "l"(mine), "r"(splits - 1)
                 : "memory");
  }
  if (!__syncthreads_or(thread == 0 && finished == splits - 1)) return;
  const Merged all =
      merge<kMaxSplits>(partials, splits, thread, [](const float* v) { return __ldcg(v); });
  out[(row * p.kv_heads + kv_head) * kOutputs + thread] = narrow(all.sum / all.total);
}

}  // namespace

cudaError_t attend(const QkvDecode& step, float* scratch, Bf16* out, cudaStream_t stream) {
  const int splits = knob("Y_SPLITS", std::clamp(multiprocessors() / (step.batch * step.kv_heads), 1, kMaxSplits));
  const dim3 blocks(step.kv_heads, splits, step.batch);
  return launch(attention_kernel, {blocks, kThreads}, stream, step, scratch, out);
}

}  // namespace yue2
