// The BF16 kernels around the linears.
#pragma once

#include "kernels/types.h"

namespace yue2 {

// `width` is 128 or 2048. With an addend, the input is bf(x + addend).
cudaError_t rmsnorm(Rows x, Rows addend, const Bf16* gamma, float eps, int rows, int width,
                    Bf16* out, cudaStream_t stream);

// `cos` and `sin` hold 64 values for each run of `heads` rows.
cudaError_t rope(Rows x, const float* cos, const float* sin, int rows, int heads, Bf16* out,
                 cudaStream_t stream);

// Each row holds `width` gate values, then `width` up values.
cudaError_t swiglu(Rows gate_up, int rows, int width, Bf16* out, cudaStream_t stream);

struct QkvDecode {
  Rows qkv;
  const Bf16* q_gamma;
  const Bf16* k_gamma;
  const float* cos;
  const float* sin;
  const int64_t* positions;  // A row whose position is outside the cache stores nothing.
  Bf16* keys;
  Bf16* values;
  int batch, capacity, heads, kv_heads;
  float eps;
};

cudaError_t qkv_decode(const QkvDecode& step, Bf16* q, cudaStream_t stream);

}  // namespace yue2
