// One warp's product with one group of 128 columns of a tile, in each weight format.
//
// 4-bit and 8-bit weights have a signed Hadamard rotation of each group folded in. The warp applies
// the same rotation to the activations, in two matrix instructions, and rounds them to INT8.
// BF16 weights meet BF16 activations as they are. All sums are exact or FP32.
#pragma once

#include <cuda_fp16.h>

#include "kernels/blocks/bf16.cuh"
#include "kernels/blocks/int8_dot.cuh"
#include "kernels/token.h"

namespace yue2 {

constexpr int kGroup = 128;
constexpr float kInvSqrtGroup = 0.08838834764831845f;
// Attention's 1 / sqrt(128), for scores in base 2.
constexpr float kScoreScale = kInvSqrtGroup * 1.4426950408889634f;
// Finite, so that an empty softmax merges as a weight of zero and not as NaN.
constexpr float kNoScore = -1e30f;
// Adding this to a small float leaves the nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23f;

__device__ inline float4 widen(uint2 bits) {
  const float2 low = widen_pair(bits.x), high = widen_pair(bits.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline uint2 narrow(float4 v) { return {narrow_pair(v.x, v.y), narrow_pair(v.z, v.w)}; }

__device__ inline float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
__device__ inline float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }
__device__ inline float dot(float4 a, float4 b) {
  return fmaf(a.x, b.x, a.y * b.y) + fmaf(a.z, b.z, a.w * b.w);
}

// sums += a b, for 16 by 16 and 16 by 8 values in the tensor cores' order.
template <bool kHalf = false>
__device__ inline void multiply_add(float4& sums, uint4 a, uint2 b) {
#define YUE2_MMA(type)                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type   \
      ".f32"                                                   \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kHalf) {
    YUE2_MMA("f16");
  } else {
    YUE2_MMA("bf16");
  }
#undef YUE2_MMA
}

// Lane l brings values 4l to 4l + 3. They are taken as a 16 by 8 matrix X, and the result is
// H16 X H8, which is sqrt(128) times as long. `rotation` in rotated.py is the same map.
class alignas(16) Rotation {
 public:
  Rotation() = default;
  __device__ explicit Rotation(uint32_t lane) {
    const auto sign = [](uint32_t i) { return i * i * i * 0x9e3779b1 & 0x80000000; };
    signs_ = {sign(4 * lane) >> 16 | sign(4 * lane + 1),
              sign(4 * lane + 2) >> 16 | sign(4 * lane + 3)};
    const auto entry = [&](int column) {
      return __popc(lane / 4 & column) % 2 ? 0xbf80u : 0x3f80u;
    };
    h8_ = entry(lane % 4 * 2) | entry(lane % 4 * 2 + 1) << 16;
  }

  __device__ float4 operator()(uint2 x) const {
    float4 left = {}, both = {};
    multiply_add(left, {h8_, h8_, h8_, h8_ ^ 0x80008000}, {x.x ^ signs_.x, x.y ^ signs_.y});
    const uint2 half_way = narrow(left);
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32"
        " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(both.x), "+f"(both.y), "+f"(both.z), "+f"(both.w)
        : "r"(half_way.x), "r"(half_way.y), "r"(h8_));
    return both;
  }

  // Undoes the rotation, but for a factor of 128. Without its signs, the map is symmetric.
  __device__ float4 transposed(uint2 x) const {
    const float4 signs = widen(uint2{signs_.x | 0x3f803f80, signs_.y | 0x3f803f80});
    return (*this)({x.x ^ signs_.x, x.y ^ signs_.y}) * signs;
  }

 private:
  uint2 signs_;
  uint32_t h8_;
};

struct Int8Quad {
  uint32_t bytes;
  float largest;  // What 127 stands for, over the warp. NaN if any value was.
};

// The bits of the largest magnitude. They order as the magnitudes do, with NaN above all.
__device__ inline uint32_t magnitude_bits(float4 v) {
  const auto size = [](float x) { return __float_as_uint(x) & 0x7fffffff; };
  return max(max(size(v.x), size(v.y)), max(size(v.z), size(v.w)));
}

// Rounds to INT8, where 127 stands for `largest`.
__device__ inline uint32_t int8_bytes(float4 v, float largest) {
  const float gain = __fdividef(127, fmaxf(largest, 1e-30f));
  const auto code = [&](float x) { return __float_as_uint(fmaf(x, gain, kRounder)); };
  const uint32_t low = __byte_perm(code(v.x), code(v.y), 0x40);
  return __byte_perm(low, __byte_perm(code(v.z), code(v.w), 0x40), 0x5410);
}

__device__ inline Int8Quad round_to_int8(float4 v) {
  const float largest = __uint_as_float(__reduce_max_sync(kWholeWarp, magnitude_bits(v)));
  return {int8_bytes(v, largest), largest};
}

// A row on its way to the lanes that multiply it. The size keeps two rows off the same banks.
struct alignas(16) StagedRow {
  uint32_t words[32];
  float scale;
};

// Lane (g, t) holds 32 columns of row g, and the scales of rows 2t and 2t + 1. INT8 values fill
// two quarters. BF16 values fill four: the first two of every four columns, and then the others.
struct Activations {
  uint4 quarters[4];
  float scales[2];
};

// Lane l brings columns 4l to 4l + 3 of each row, in BF16.
template <WeightFormat kFormat, int kRows>
__device__ inline Activations distribute(const uint2* rows, Rotation rotation, StagedRow* staged) {
  constexpr bool kBf16 = kFormat == WeightFormat::kBf16;
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  Int8Quad rounded[kRows];
#pragma unroll
  for (int row = 0; row < (kBf16 ? 0 : kRows); ++row)
    rounded[row] = round_to_int8(rotation(rows[row]));
  Activations out = {};
#pragma unroll
  for (int half = 0; half < 1 + kBf16; ++half) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      staged[row].words[lane] = !kBf16 ? rounded[row].bytes : half ? rows[row].y : rows[row].x;
      if (!kBf16 && lane == 0) staged[row].scale = rounded[row].largest * (1.0f / 127);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      out.quarters[2 * half + i] = load_bits(staged[g % kRows].words + 8 * t + 4 * i);
      if (!kBf16) out.scales[i] = staged[(2 * t + i) % kRows].scale;
    }
    __syncwarp();
  }
  return out;
}

// Lane (g, t) holds 16 bytes of weight rows g and g + 8, and those rows' scales.
struct Weights {
  uint4 upper, lower;
  uint32_t scales;
};

template <WeightFormat kFormat>
__device__ inline Weights load_weights(const uint8_t* piece, int group) {
  const int lane = threadIdx.x % 32;
  const uint8_t* codes = piece + group * (kTileRows * kGroup / 2) + 16 * lane;
  const uint32_t* scales = reinterpret_cast<const uint32_t*>(piece + kPieceCodeBytes);
  return {load_bits(codes), load_bits(codes + 512),
          kFormat == WeightFormat::kBf16 ? 0 : scales[8 * group + lane / 4]};
}

// A signed nibble n stands for 16 n + 8, so the sixteen levels are symmetric.
__device__ inline uint2 unpack(uint32_t nibbles) {
  const auto high = [](uint32_t bits) {
    asm("lop3.b32 %0, %0, 0xf0f0f0f0, 0x08080808, 0xea;" : "+r"(bits));
    return bits;
  };
  return {high(nibbles), high(nibbles * 16)};
}

// Adds the product with a tile's piece of this index. The sums are in the order of TileSums.
template <WeightFormat kFormat>
__device__ inline void accumulate(float4& sums, const Weights& w, const Activations& a, int piece) {
  const uint4 x = a.quarters[piece];
  if constexpr (kFormat == WeightFormat::kBf16) {
    multiply_add(sums, {w.upper.x, w.lower.x, w.upper.y, w.lower.y}, {x.x, x.y});
    multiply_add(sums, {w.upper.z, w.lower.z, w.upper.w, w.lower.w}, {x.z, x.w});
    return;
  }
  TileSums exact;
  if constexpr (kFormat == WeightFormat::kInt8) {
    exact.add({w.upper.x, w.upper.y}, {w.lower.x, w.lower.y}, {x.x, x.y});
    exact.add({w.upper.z, w.upper.w}, {w.lower.z, w.lower.w}, {x.z, x.w});
  } else {
    const uint4 next = a.quarters[1];
    exact.add(unpack(w.upper.x), unpack(w.lower.x), {x.x, x.y});
    exact.add(unpack(w.upper.y), unpack(w.lower.y), {x.z, x.w});
    exact.add(unpack(w.upper.z), unpack(w.lower.z), {next.x, next.y});
    exact.add(unpack(w.upper.w), unpack(w.lower.w), {next.z, next.w});
  }
  const float2 scales = widen_pair(w.scales);
  sums = {fmaf(exact.v[0][0], scales.x * a.scales[0], sums.x),
          fmaf(exact.v[0][1], scales.x * a.scales[1], sums.y),
          fmaf(exact.v[1][0], scales.y * a.scales[0], sums.z),
          fmaf(exact.v[1][1], scales.y * a.scales[1], sums.w)};
}

}  // namespace yue2
