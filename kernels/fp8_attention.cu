// A block takes 192 rows, which are 96 queries for the two heads of one KV head, and streams
// that head's key tiles through a ring. Each warp has 16 rows.
//
// q and the keys get the same Hadamard rotation, which spreads their outliers, and are rounded to
// INT8, with a scale for each query and for each tile. The softmax's weights are E4M3 numbers
// relative to the largest in their row and tile. A tile's products are added up in FP32.
#include "kernels/fp8_attention.h"

#include <cuda_fp8.h>

#include "kernels/blocks/byte_gemm.cuh"
#include "kernels/blocks/ring.cuh"

namespace yue2 {
namespace {

constexpr int kValuesAt = kTileKeys * 128;
// After the values come eight rows. The even ones hold a 1 for each real key, so the product with
// the weights gives their sum to every lane. Results of the odd ones are not used, and the first
// of them holds the keys' scale and the values' scale.
constexpr int kOnesRow = kHeadDim;
constexpr int kScalesAt = kValuesAt + (kOnesRow + 1) * 128 + 16;
constexpr uint32_t kFp8One = 0x38;
constexpr float kLargestFp8 = 448;

constexpr int kPackWarps = kTileKeys / 16;

// Each warp packs 16 positions, and each lane four dimensions of them.
__global__ void __launch_bounds__(32 * kPackWarps)
    pack_kernel(const Bf16* keys, const Bf16* values, int positions, uint8_t* tiles) {
  __shared__ uint2 warp_largest[kPackWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first = blockIdx.x * kTileKeys + 16 * warp;
  const Rotation rotation(lane);
  await_inputs();
  uint2 k[16], v[16], largest = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    // Past the end the last key repeats, so that no made-up score can be a row's largest.
    const size_t at = (size_t(min(first + i, positions - 1)) * kKvHeads + blockIdx.y) * 32 + lane;
    k[i] = reinterpret_cast<const uint2*>(keys)[at];
    v[i] = first + i < positions ? reinterpret_cast<const uint2*>(values)[at] : uint2{};
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    largest.x = max(largest.x, magnitude_bits(rotation(k[i])));
    largest.y = max(largest.y, magnitude_bits(widen(v[i])));
  }
  largest = {__reduce_max_sync(kWholeWarp, largest.x), __reduce_max_sync(kWholeWarp, largest.y)};
  if (lane == 0) warp_largest[warp] = largest;
  __syncthreads();
  for (const uint2& other : warp_largest) {
    largest = {max(largest.x, other.x), max(largest.y, other.y)};
  }
  const float key_range = __uint_as_float(largest.x), value_range = __uint_as_float(largest.y);

  uint8_t* tile = tiles + (size_t(blockIdx.x) * kKvHeads + blockIdx.y) * kKeyTileBytes;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    *reinterpret_cast<uint32_t*>(tile + swizzled(16 * warp + i, 4 * lane)) =
        int8_bytes(rotation(k[i]), key_range);
  }
  // Word t of a row has the positions whose weights lane t holds: 2t, 2t + 1, 2t + 8 and 2t + 9.
  const float gain = kLargestFp8 / fmaxf(value_range, 1e-30f);
  uint32_t words[4][4], ones[4] = {};
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const int order[4] = {2 * t, 2 * t + 1, 2 * t + 8, 2 * t + 9};
    float4 x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = widen(v[order[i]]) * gain;
      if (first + order[i] < positions && lane % 2 == 0) ones[t] |= kFp8One << 8 * i;
    }
    words[0][t] = __nv_fp8x4_e4m3(float4{x[0].x, x[1].x, x[2].x, x[3].x}).__x;
    words[1][t] = __nv_fp8x4_e4m3(float4{x[0].y, x[1].y, x[2].y, x[3].y}).__x;
    words[2][t] = __nv_fp8x4_e4m3(float4{x[0].z, x[1].z, x[2].z, x[3].z}).__x;
    words[3][t] = __nv_fp8x4_e4m3(float4{x[0].w, x[1].w, x[2].w, x[3].w}).__x;
  }
  const auto store_row = [&](int row, const uint32_t (&w)[4]) {
    *reinterpret_cast<uint4*>(tile + kValuesAt + swizzled(row, 16 * warp)) = {w[0], w[1], w[2],
                                                                              w[3]};
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) store_row(4 * lane + i, words[i]);
  if (threadIdx.x == 1) {  // Its 16 bytes are the ones at kScalesAt.
    ones[0] = __float_as_uint(key_range / 127),
    ones[1] = __float_as_uint(value_range / kLargestFp8);
  }
  if (lane < 8) store_row(kOnesRow + lane, ones);
}

// With three warpgroups, two can keep the tensor cores busy while one works on its softmax. More
// would not have enough registers.
constexpr int kWarpgroups = 3;
constexpr int kWarps = 4 * kWarpgroups;
constexpr int kBlockRows = 16 * kWarps;
// As many as fit in 227 KB of shared memory on sm90, and in 99 KB elsewhere.
constexpr int kSlots = kArch == 90 ? 6 : 2;
// The queries, the slots, and room to align them to 1024 bytes.
constexpr int kSharedBytes = kBlockRows * 128 + kSlots * kKeyTileBytes + 1024;
// Two rotations make a product 128 times too large.
constexpr float kRotatedScoreScale = kScoreScale / kHeadDim;

// Converts one row's scores to E4M3 weights, and returns the largest score in base 2.
//
// An E4M3 number's byte is within 0.35 of 8 log2(x) plus a constant. So the byte is
// a linear function of the score, and one integer multiply-add takes the place of the exponential.
// That raises a weight's rounding error from 2.6% to 3.1% (RMS).
template <int kHalf>
__device__ float softmax_weights(uint32_t (&weights)[16], const int (&scores)[64], float scale) {
  constexpr int kLargestByte = 126;
  const int* own = scores + 2 * kHalf;
  int largest[2] = {INT_MIN, INT_MIN};
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    largest[j % 2] = __vimax3_s32(largest[j % 2], own[4 * j], own[4 * j + 1]);
  }
  // The byte is the top one of a 32-bit number.
  const float slope = fminf(fmaxf(rintf(scale * 0x1p27f), 1), 0x1p30f);
  const int reach = __fdividef(kLargestByte * 0x1p24f, slope);
  int top = max(largest[0], largest[1]);
  top = max(top, __shfl_xor_sync(kWholeWarp, top, 1));
  top = max(top, __shfl_xor_sync(kWholeWarp, top, 2));
  const uint32_t factor = slope, offset = (2 * kLargestByte + 1 << 23) - top * factor;
  const auto pair = [&](int j) {
    const auto byte = [&](int score) { return max(score, top - reach) * factor + offset; };
    return __byte_perm(byte(own[4 * j]), byte(own[4 * j + 1]), 0x73);
  };
#pragma unroll
  for (int j = 0; j < 16; j += 2) weights[j + kHalf] = __byte_perm(pair(j), pair(j + 1), 0x5410);
  return top * scale;
}

__global__ void __launch_bounds__(32 * kWarps, 1)
    attend_kernel(const Bf16* q, int queries, const uint8_t* tiles, int tile_count, Bf16* out) {
  extern __shared__ uint8_t dynamic[];
  __shared__ RingBarriers barriers;
  uint8_t* rounded_q = dynamic + -shared_address(dynamic) % 1024;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  Ring<kKeyTileBytes, kSlots, false> ring(rounded_q + kBlockRows * 128, kSlots, barriers);
  if (threadIdx.x == 0) ring.initialize(kWarps);
  __syncthreads();
  await_inputs();

  // The first warp also fills the ring, half of it ahead, so that it seldom waits for the others.
  auto feeder = ring;
  const auto feed = [&](int tile) {
    if (warp > 0 || tile >= tile_count) return;
    feeder.fill(tiles + (size_t(tile) * kKvHeads + blockIdx.y) * kKeyTileBytes, kKeyTileBytes);
  };
  for (int tile = 0; tile < kSlots / 2; ++tile) feed(tile);

  const int first_row = blockIdx.x * kBlockRows + 16 * warp;
  const auto offset_of = [](int row) {
    return ((size_t(row / 2) * kKvHeads + blockIdx.y) * 2 + row % 2) * kHeadDim;
  };
  const Rotation rotation(lane);
  float q_scales[2] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const Bf16* row = q + offset_of(min(first_row + i, 2 * queries - 1));
    const Int8Quad x = round_to_int8(rotation(reinterpret_cast<const uint2*>(row)[lane]));
    *reinterpret_cast<uint32_t*>(rounded_q + swizzled(16 * warp + i, 4 * lane)) = x.bytes;
    if (i % 8 == lane / 4) q_scales[i / 8] = x.largest * (kRotatedScoreScale / 127);
  }
  order_with_async_units();
  __syncthreads();

  float sums[64] = {}, totals[2] = {}, largest[2] = {kNoScore, kNoScore};
#pragma unroll 1
  for (int tile = 0; tile < tile_count; ++tile) {
    feed(tile + kSlots / 2);
    const uint8_t* slot = ring.front();
    const float2 scales = *reinterpret_cast<const float2*>(slot + kScalesAt);
    int scores[64];
    multiply_int8(scores, shared_address(rounded_q) + warp / 4 * 64 * 128, shared_address(slot));
    uint32_t weights[16];
    const float tops[2] = {softmax_weights<0>(weights, scores, q_scales[0] * scales.x),
                           softmax_weights<1>(weights, scores, q_scales[1] * scales.x)};
    float products[68];
    multiply_fp8(products, weights, shared_address(slot) + kValuesAt);
    ring.pop(!kWarpgroupProducts);

    if (__any_sync(kWholeWarp, tops[0] > largest[0] || tops[1] > largest[1])) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float shrink = exp2f(fminf(largest[h] - tops[h], 0));
        largest[h] = fmaxf(largest[h], tops[h]);
        totals[h] *= shrink;
#pragma unroll
        for (int i = 0; i < 32; ++i) sums[i / 2 * 4 + 2 * h + i % 2] *= shrink;
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float weight = exp2f(tops[h] - largest[h]), gain = weight * scales.y;
      totals[h] = fmaf(products[64 + 2 * h], weight, totals[h]);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int at = i / 2 * 4 + 2 * h + i % 2;
        sums[at] = fmaf(products[at], gain, sums[at]);
      }
    }
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = first_row + 8 * h + lane / 4;
    if (row >= 2 * queries) continue;
    uint32_t* pairs = reinterpret_cast<uint32_t*>(out + offset_of(row)) + lane % 4;
    const float gain = 1 / totals[h];
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      pairs[4 * j] = narrow_pair(sums[4 * j + 2 * h] * gain, sums[4 * j + 2 * h + 1] * gain);
    }
  }
}

}  // namespace

cudaError_t pack_key_tiles(const Bf16* keys, const Bf16* values, int positions, uint8_t* tiles,
                           cudaStream_t stream) {
  const dim3 blocks(ceil_div(positions, kTileKeys), kKvHeads);
  return launch(pack_kernel, {blocks, 32 * kPackWarps}, stream, keys, values, positions, tiles);
}

cudaError_t attend_fp8(const Bf16* q, int queries, const uint8_t* tiles, int tile_count, Bf16* out,
                       cudaStream_t stream) {
  const dim3 blocks(ceil_div(2 * queries, kBlockRows), kKvHeads);
  return launch(attend_kernel, {blocks, 32 * kWarps, kSharedBytes}, stream, q, queries, tiles,
                tile_count, out);
}

}  // namespace yue2
