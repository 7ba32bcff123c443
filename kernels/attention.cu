// The blocks of one KV head split its cache, and then each merges a share of the outputs in a
// fixed order. Sixteen lanes hold a position, and serve both query heads from one read of it.
// Scores and sums stay in FP32; only q, k and the result are rounded to BF16.
#include "kernels/attention.h"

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

// A normalized output, and the base-2 logarithm of its weight. In a mailbox all zeros means
// "not yet", so one 8-byte store publishes it, with no fence and no counter.
struct alignas(8) Share {
  float value, log_weight;
};

__device__ Share merge_warps(const Partial (&warps)[kWarps], int output) {
  const int head = output / kHeadDim;
  float largest = kNoScore, sum = 0, total = 0;
#pragma unroll
  for (const Partial& warp : warps) largest = fmaxf(largest, warp.largest[head]);
#pragma unroll
  for (const Partial& warp : warps) {
    const float shrink = exp2f(warp.largest[head] - largest);
    sum = fmaf(warp.sums[output], shrink, sum);
    total = fmaf(warp.total[head], shrink, total);
  }
  return total == 0 ? Share{0, kNoScore} : Share{__fdividef(sum, total), largest + __log2f(total)};
}

__device__ void post(Share* mailbox, Share share) {
  const uint32_t weight = __float_as_uint(share.log_weight);
  const uint64_t bits = uint64_t(weight ? weight : 0x80000000) << 32 | __float_as_uint(share.value);
  *reinterpret_cast<volatile uint64_t*>(mailbox) = bits;
}

// All of a head's blocks are resident, or soon will be, since the grid fits the GPU.
__device__ Share collect(Share* mailbox) {
  volatile uint64_t* slot = reinterpret_cast<volatile uint64_t*>(mailbox);
  uint64_t bits;
  while (!(bits = *slot)) {
  }
  *slot = 0;
  return {__uint_as_float(bits), __uint_as_float(bits >> 32)};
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
      for (int i = 0; i < 8; ++i)
        heads[h].sums[i] = fmaf(weights[h][n], value[i], heads[h].sums[i]);
    }
  }
}

struct Batch {
  uint4 keys[kBatch], values[kBatch];
};

__global__ void __launch_bounds__(kThreads, 2)
    attention_kernel(const __grid_constant__ QkvDecode p, int splits, Share* mailboxes, Bf16* out) {
  __shared__ uint4 fresh[kHeadsPerKv + 2][kHeadLanes];  // This token's q, q, k and v.
  __shared__ alignas(16) Partial warps[kWarps];
  const int merged_head = blockIdx.x / splits, split = blockIdx.x % splits;
  const int row = merged_head / p.kv_heads, kv_head = merged_head % p.kv_heads;
  const int thread = threadIdx.x, group = thread / kHeadLanes, lane = thread % kHeadLanes;
  const int stride = splits * kGroups * kBatch, slot_size = p.kv_heads * kHeadDim;
  const size_t base = size_t(row) * p.capacity * slot_size + kv_head * kHeadDim;
  Bf16* keys = p.keys + base;
  Bf16* values = p.values + base;

  const int64_t stated = p.positions[row];
  const int length = max(min(stated, int64_t(p.capacity)), int64_t(0));
  const int start = split * kGroups * kBatch;
  // The first batch goes to registers, and the next four to L2.
  const int ahead =
      start + thread % (kGroups * kBatch) + (1 + thread / (kGroups * kBatch)) * stride;
  if (ahead < length) {
    prefetch(keys + size_t(ahead) * slot_size, kHeadDim * sizeof(Bf16));
    prefetch(values + size_t(ahead) * slot_size, kHeadDim * sizeof(Bf16));
  }
  const bool is_fresh = group < kHeadsPerKv + 2;
  const int head = group < kHeadsPerKv ? kHeadsPerKv * kv_head + group
                                       : p.heads + (group - kHeadsPerKv) * p.kv_heads + kv_head;
  const Bf16* projected = p.qkv[row] + head * kHeadDim + 8 * lane;
  const int angle = row * (kHeadDim / 2) + lane % (kHeadLanes / 2) * 8;
  const Eight gamma = load((group < kHeadsPerKv ? p.q_gamma : p.k_gamma) + 8 * lane);
  const Eight cos = load(p.cos + angle), sin = load(p.sin + angle);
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
  await_inputs();

  if (is_fresh) {
    const uint4 raw_bits = load_bits(projected);
    const uint4 normed = normalize_head(raw_bits, narrow(gamma), p.eps);
    const uint4 rotated = rotate(normed, narrow(cos), narrow(sin));
    fresh[group][lane] = group == kHeadsPerKv + 1 ? raw_bits : rotated;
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

  static_assert(kThreads == kOutputs, "each thread posts one output, and collects one");
  Share* boxes = mailboxes + merged_head * kMaxSplits * kOutputs;
  post(boxes + thread * splits + split, merge_warps(warps, thread));
  // Neighbouring lanes hold one output's shares; `splits` is a power of two.
  const Share share = collect(boxes + split * kOutputs + thread);
  float largest = share.log_weight;
  for (int lanes = 1; lanes < splits; lanes *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, lanes));
  }
  float total = exp2f(share.log_weight - largest), sum = total * share.value;
  for (int lanes = 1; lanes < splits; lanes *= 2) {
    total += __shfl_xor_sync(kWholeWarp, total, lanes);
    sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
  }
  if (thread & (splits - 1)) return;
  const int output = (split * kOutputs + thread) >> (__ffs(splits) - 1);
  out[merged_head * kOutputs + output] = narrow(__fdividef(sum, total));
}

}  // namespace

cudaError_t attend(const QkvDecode& step, float* scratch, Bf16* out, cudaStream_t stream) {
  int splits = kMaxSplits;
  while (splits > 1 && splits * step.kv_heads * step.batch > multiprocessors()) splits /= 2;
  const unsigned blocks = splits * step.kv_heads * step.batch;
  return launch(attention_kernel, {blocks, kThreads}, stream, step, splits,
                reinterpret_cast<Share*>(scratch), out);
}

}  // namespace yue2
