// The W4A4 product of 1 to 8 rows: y = bf(fma(S, (norm * row_norm) * scale, bias)).
#pragma once

#include "kernels/types.h"

namespace yue2 {

struct Product {
  PackedWeight weight;
  const Bf16* bias = nullptr;
  // The weight holds gate rows, then up rows, and `out` gets their SwiGLU: half as many values.
  bool swiglu = false;
  Bf16* out = nullptr;
};

// Whether a separate quantizer is quicker, because there is too much for each block to repeat.
bool prefers_two_launches(const QuantizerInput& input);

// Quantizes and multiplies in one launch.
cudaError_t w4a4_gemv(const QuantizerInput& input, const Product& product, cudaStream_t stream);

cudaError_t w4a4_gemv(const PackedRows& input, const Product& product, cudaStream_t stream);

}  // namespace yue2
