// Per-row INT8 quantization, and the product of 1 to 8 such rows with INT8 weights.
#pragma once

#include "kernels/types.h"

namespace yue2 {

struct Int8Rows {
  int8_t* values;
  float* scales;
  int rows;
  int width;  // A multiple of kInt8WidthStep.
};

constexpr int kInt8WidthStep = 64;

// scale = max(absmax, 1e-12) / 127, and value = clamp(rint(x / scale), -127, 127).
cudaError_t quantize_int8(Rows x, Int8Rows out, cudaStream_t stream);

// out = bf(float(S) * (input scale * weight scale)).
cudaError_t w8a8_gemv(Int8Rows input, Int8Rows weight, Bf16* out, cudaStream_t stream);

}  // namespace yue2
