// One token's attention: QK norm, RoPE, the cache update, and softmax over the live cache.
#pragma once

#include "kernels/elementwise.h"

namespace yue2 {

constexpr int kHeadsPerKv = 2;
constexpr int kMaxSplits = 16;
// For each row and KV head: every split's outputs, each with the logarithm of its weight.
constexpr int kAttentionScratchFloats = kMaxSplits * kHeadsPerKv * kHeadDim * 2;

// `scratch` starts as zeros, and can be reused by launches that do not overlap. Of the
// inputs, only qkv may come from one of our kernels directly before.
cudaError_t attend(const QkvDecode& step, float* scratch, Bf16* out, cudaStream_t stream);

}  // namespace yue2
