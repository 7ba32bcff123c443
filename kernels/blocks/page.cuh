// One warp's attention over pages of the cache, for the two query heads of a KV head.
//
// A page lies in the order in which the tensor cores take it, which `Page::place` gives. The two
// heads fill the eight columns four times over. Scores and sums are FP32; q and the softmax's
// weights are rounded to BF16, or to FP16 beside an INT8 page.
#pragma once

#include "kernels/blocks/tile_dot.cuh"

namespace yue2 {

constexpr int kPageValues = kPagePositions * kHeadDim;

// Unnormalized softmax sums of both query heads, with scores in base 2.
struct Partial {
  float sums[2][kHeadDim];
  float largest[2], total[2];
};

template <bool kInt8>
struct Page {
  static constexpr int kBytes = kInt8 ? kInt8PageBytes : kBf16PageBytes;

  __device__ static uint32_t pack(float low, float high) {
    if constexpr (!kInt8) return narrow_pair(low, high);
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }

  // Steps 0 to 7 are the keys, and 8 to 15 the values.
  __device__ static uint4 fragment(const uint8_t* page, int step) {
    const int index = 32 * step + threadIdx.x % 32;
    if constexpr (!kInt8) return reinterpret_cast<const uint4*>(page)[index];
    const uint2 bytes = reinterpret_cast<const uint2*>(page)[index];
    // A byte below 0x64 is an FP16 number from 1024 on, in steps of one.
    const auto halves = [](uint32_t four, int selector) {
      const uint32_t bits = __byte_perm(four ^ 0x80808080, 0x64, selector);
      const __half2 pair = reinterpret_cast<const __half2&>(bits) - __float2half2_rn(1024 + 128);
      return reinterpret_cast<const uint32_t&>(pair);
    };
    return {halves(bytes.x, 0x4140), halves(bytes.x, 0x4342), halves(bytes.y, 0x4140),
            halves(bytes.y, 0x4342)};
  }

  // The index of dimension d of a key or a value among the page's numbers.
  __device__ static int place(int position, bool is_value, int d) {
    return is_value ? kPageValues + d / 16 * 256 + d % 8 * 32 + position % 8 / 2 * 8 +
                          position / 8 * 4 + d / 8 % 2 * 2 + position % 2
                    : d / 32 * 512 + d / 4 % 2 * 256 + position % 8 * 32 + d / 8 % 4 * 8 +
                          d / 2 % 2 * 4 + position / 8 * 2 + d % 2;
  }

  // Lane l gets dimensions 4l to 4l + 3 of a key or a value.
  __device__ static float4 load(const uint8_t* page, int position, bool is_value) {
    const auto number = [&](int i) -> float {
      const int at = place(position, is_value, threadIdx.x % 32 * 4 + i);
      return kInt8 ? int8_t(page[at]) : widen(reinterpret_cast<const Bf16*>(page)[at]);
    };
    const float* ranges = reinterpret_cast<const float*>(page + 2 * kPageValues);
    const float gain = kInt8 ? ranges[is_value * kPagePositions + position] / 127 : 1;
    return float4{number(0), number(1), number(2), number(3)} * gain;
  }

  // Lane l brings dimensions 4l to 4l + 3 of a key or a value.
  __device__ static void store(uint8_t* page, int position, bool is_value, float4 v) {
    const int lane = threadIdx.x % 32;
    const Int8Quad rounded = kInt8 ? round_to_int8(v) : Int8Quad{};
    const float values[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = place(position, is_value, 4 * lane + i);
      if constexpr (kInt8) {
        page[at] = rounded.bytes >> 8 * i;
      } else {
        reinterpret_cast<Bf16*>(page)[at] = narrow(values[i]);
      }
    }
    if (kInt8 && lane == 0) {
      reinterpret_cast<float*>(page + 2 * kPageValues)[is_value * kPagePositions + position] =
          rounded.largest;
    }
  }
};

// A query as 16-bit values, with room that keeps two heads off the same banks.
struct alignas(16) Query {
  uint2 quads[32 + 8];
};

// Lane (g, t) scores positions g and g + 8, and sums dimensions 64a + 16t + 8r + g.
template <bool kInt8>
class Softmax {
 public:
  // Positions from `live` on do not count.
  __device__ void add(const uint8_t* page, const Query (&queries)[2], int live) {
    using Format = Page<kInt8>;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float4 even = {}, odd = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint4 q = load_bits(queries[g % 2].quads + 8 * j + 2 * t);
      multiply_add<kInt8>(even, Format::fragment(page, 2 * j), {q.x, q.y});
      multiply_add<kInt8>(odd, Format::fragment(page, 2 * j + 1), {q.z, q.w});
    }
    float scores[2][2] = {{even.x + odd.x, even.y + odd.y}, {even.z + odd.z, even.w + odd.w}};
    const float* ranges = reinterpret_cast<const float*>(page + 2 * kPageValues) + g;
    float shrink[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float largest = largest_[h];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if constexpr (kInt8) scores[r][h] *= ranges[8 * r] * (1.0f / 127);
        if (g + 8 * r >= live) scores[r][h] = 2 * kNoScore;
        largest = fmaxf(largest, scores[r][h]);
      }
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, lanes));
      }
      shrink[h] = exp2f(largest_[h] - largest);
      largest_[h] = largest;
      scores[0][h] = exp2f(scores[0][h] - largest);
      scores[1][h] = exp2f(scores[1][h] - largest);
      total_[h] = fmaf(total_[h], shrink[h], scores[0][h] + scores[1][h]);
    }
    uint32_t weights[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float range = kInt8 ? ranges[kPagePositions + 8 * r] : 1;
      asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
          : "=r"(weights[r])
          : "r"(Format::pack(scores[r][0] * range, scores[r][1] * range)));
    }
    // Four runs of 16 dimensions share an accumulator: each keeps one pair of columns.
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      sums_[a] = sums_[a] * float4{shrink[0], shrink[1], shrink[0], shrink[1]};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        multiply_add<kInt8>(sums_[a], Format::fragment(page, 8 + 4 * a + i),
                            g / 2 == i ? uint2{weights[0], weights[1]} : uint2{});
      }
    }
  }

  __device__ void store(Partial& partial) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      const float4 sums = kInt8 ? sums_[a] * (1.0f / 127) : sums_[a];
      const int d = 64 * a + lane % 4 * 16 + lane / 4;
      partial.sums[0][d] = sums.x, partial.sums[1][d] = sums.y;
      partial.sums[0][d + 8] = sums.z, partial.sums[1][d + 8] = sums.w;
    }
    float total = lane % 2 ? total_[1] : total_[0];
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) total += __shfl_xor_sync(kWholeWarp, total, lanes);
    if (lane < 2) {
      partial.largest[lane] = lane ? largest_[1] : largest_[0];
      partial.total[lane] = total;
    }
  }

 private:
  float largest_[2] = {kNoScore, kNoScore}, total_[2] = {};
  float4 sums_[2] = {};
};

}  // namespace yue2
