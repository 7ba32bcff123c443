// Products of 8-bit rows of 128 bytes, for 16 rows of A in each warp and all rows of B.
//
// B lies in shared memory, in the order that `swizzled` gives. Lane (g, t) = (lane / 4, lane % 4)
// gets the results of A's rows g and g + 8 with B's rows 8j + 2t and 8j + 2t + 1, at index
// 4j + 2 (row of A / 8) + (row of B % 2).
//
// There are three forms with this one layout. sm90 has warpgroup instructions, for which four
// warps make the call together. sm89 and the later GPUs use `mma.sync`. Earlier GPUs have no FP8
// arithmetic, and widen each byte to FP16, which is exact.
#pragma once

#include "kernels/blocks/tile_dot.cuh"

namespace yue2 {

// Where a row's byte lies. The eight rows of an aligned 1024 bytes use different banks.
__device__ inline int swizzled(int row, int byte) { return row * 128 + (byte ^ row % 8 * 16); }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The warpgroup instructions' description of swizzled rows. Adding 2 moves it on by 32 bytes.
__device__ inline uint64_t matrix_descriptor(uint32_t address) {
  return 1ull << 62 | uint64_t(1024 / 16) << 32 | 1 << 16 | address / 16;
}

#define YUE2_4(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define YUE2_16(c, d, i) \
  YUE2_4(c, d, i), YUE2_4(c, d, i + 4), YUE2_4(c, d, i + 8), YUE2_4(c, d, i + 12)
#define YUE2_64(c, d) YUE2_16(c, d, 0), YUE2_16(c, d, 16), YUE2_16(c, d, 32), YUE2_16(c, d, 48)
#define YUE2_FIRST_64                                                                        \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"   \
  "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45," \
  "%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// clang-format off
#define YUE2_INT8_STEP(add) \
  "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" YUE2_FIRST_64 "}, a, b, " add ";" \
  "add.s64 a, a, 2; add.s64 b, b, 2;"
#define YUE2_FP8_STEP(a, add) \
  "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" YUE2_FIRST_64 ",%64,%65,%66,%67}," \
  "{" a "}, b, " add ", 1, 1; add.s64 b, b, 2;"
#define YUE2_FINISH "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

// Multiplies INT8 rows. `a` is the address of the warpgroup's 64 swizzled rows.
__device__ inline void multiply_int8(int (&d)[64], uint32_t a, uint32_t b) {
  asm volatile("{ .reg .b64 a, b; mov.b64 a, %64; mov.b64 b, %65; wgmma.fence.sync.aligned;"
               YUE2_INT8_STEP("0") YUE2_INT8_STEP("1") YUE2_INT8_STEP("1") YUE2_INT8_STEP("1")
               YUE2_FINISH "}"
               : YUE2_64("=r", d)
               : "l"(matrix_descriptor(a)), "l"(matrix_descriptor(b))
               : "memory");
}

// Multiplies E4M3 rows, of which B has 136. `a` holds four fragments of 32 columns.
__device__ inline void multiply_fp8(float (&d)[68], const uint32_t (&a)[16], uint32_t b) {
  asm volatile("{ .reg .b64 b; mov.b64 b, %84; wgmma.fence.sync.aligned;"
               YUE2_FP8_STEP("%68,%69,%70,%71", "0") YUE2_FP8_STEP("%72,%73,%74,%75", "1")
               YUE2_FP8_STEP("%76,%77,%78,%79", "1") YUE2_FP8_STEP("%80,%81,%82,%83", "1")
               YUE2_FINISH "}"
               : YUE2_64("=f", d), YUE2_4("=f", d, 64)
               : YUE2_16("r", a, 0), "l"(matrix_descriptor(b))
               : "memory");
}
// clang-format on

constexpr bool kWarpgroupProducts = true;

#else

// Loads four blocks of 8 rows by 16 bytes. Each lane gives the address of one row.
__device__ inline uint4 load_fragments(uint32_t address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ inline void add_product(int* d, uint4 a, uint2 b) {
  TileSums sums = {{{d[0], d[1]}, {d[2], d[3]}}};
  sums.add({a.x, a.z}, {a.y, a.w}, b);
  d[0] = sums.v[0][0], d[1] = sums.v[0][1], d[2] = sums.v[1][0], d[3] = sums.v[1][1];
}

__device__ inline void add_product(float* d, uint4 a, uint2 b) {
#if __CUDA_ARCH_LIST__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
  // An E4M3 number's bits, moved to FP16's places, are that number over 256. So every result is
  // 65536 times too small, which cancels in the softmax's quotient.
  float4 sums = {d[0], d[1], d[2], d[3]};
#pragma unroll
  for (int shift = 0; shift <= 8; shift += 8) {
    const auto halves = [&](uint32_t x) {
      return x << shift & 0x80008000 | x << shift >> 1 & 0x3f803f80;
    };
    multiply_add<true>(sums, {halves(a.x), halves(a.y), halves(a.z), halves(a.w)},
                       {halves(b.x), halves(b.y)});
  }
  d[0] = sums.x, d[1] = sums.y, d[2] = sums.z, d[3] = sums.w;
#endif
}

template <class T, int kCount>
__device__ inline void multiply_rows(T (&d)[kCount], const uint32_t (&a)[16], uint32_t b) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (T& result : d) result = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t* own = a + 8 * half;
    const uint32_t rows = b + swizzled(lane % 8, 64 * half + lane / 8 * 16);
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const uint4 v = load_fragments(rows + 1024 * j);
      add_product(d + 4 * j, {own[0], own[1], own[2], own[3]}, {v.x, v.y});
      add_product(d + 4 * j, {own[4], own[5], own[6], own[7]}, {v.z, v.w});
    }
  }
}

__device__ inline void multiply_int8(int (&d)[64], uint32_t a, uint32_t b) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
  uint32_t own[16];
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const uint4 v = load_fragments(a + swizzled(row, 32 * k + lane / 16 * 16));
    own[4 * k] = v.x, own[4 * k + 1] = v.y, own[4 * k + 2] = v.z, own[4 * k + 3] = v.w;
  }
  multiply_rows(d, own, b);
}

__device__ inline void multiply_fp8(float (&d)[68], const uint32_t (&a)[16], uint32_t b) {
  multiply_rows(d, a, b);
}

constexpr bool kWarpgroupProducts = false;

#endif

}  // namespace yue2
