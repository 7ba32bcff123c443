// The unnormalized Sylvester Hadamard transform of 2048 values, by a team of 256 threads.
#pragma once

#include "kernels/blocks/bf16.cuh"

namespace yue2 {

constexpr int kTeamThreads = kHadamardBlock / 8;

// A block may hold several teams, which synchronize apart from each other.
__device__ inline void sync_team() {
  asm volatile(
      "{ .reg .pred first; setp.lt.u32 first, %0, %1; @first bar.sync 1, %1; @!first bar.sync 2, "
      "%1; }" ::"r"(threadIdx.x),
      "n"(kTeamThreads)
      : "memory");
}

__device__ inline void butterflies(Eight& x) {
#pragma unroll
  for (int stride = 1; stride < 8; stride *= 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i & stride) continue;
      const float a = x[i], b = x[i + stride];
      x[i] = __fadd_rn(a, b);
      x[i + stride] = __fsub_rn(a, b);
    }
  }
}

// Thread t brings elements 8t to 8t+7, and leaves with elements t, t+256, ..., t+1792.
// The strides rise from 1 to 1024, so each sum rounds as in the textbook loop.
__device__ inline void hadamard(Eight& x, float* exchange) {
  const int thread = threadIdx.x % kTeamThreads;
  butterflies(x);
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    const float sign = thread & lanes ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(kWholeWarp, x[i], lanes));
  }
  store(exchange + 8 * thread, x);
  sync_team();
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = exchange[thread + kTeamThreads * i];
  butterflies(x);
}

}  // namespace yue2
