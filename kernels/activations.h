// The kernels of the stages after the tokens, which work on thousands of rows.
#pragma once

#include "kernels/types.h"

namespace yue2 {

struct Fp8Rows {
  EvenRows x;
  int rows, width;    // The result's width: 2048 or 6144.
  const Bf16* gamma;  // If set, the input is x's RMS norm.
  float eps;
  bool swiglu;      // x holds gate and up, and the input is their SwiGLU.
  uint8_t* values;  // E4M3.
  float* scales;    // One a row.
};

cudaError_t quantize_fp8(const Fp8Rows& rows, cudaStream_t stream);

// One-byte weights with a scale for each row, which become BF16.
struct ByteMatrix {
  const uint8_t* values;  // [rows, width], INT8 or E4M3.
  const float* scales;
  int rows, width;  // The width is a multiple of eight.
  bool fp8;
  Bf16* out;
};

cudaError_t widen_rows(const ByteMatrix& matrix, cudaStream_t stream);

// x += bias + residual, in place, and out = x + gain * sin(alpha * x)^2.
struct Snake {
  float* x;               // [count / channels, channels]
  const float* residual;  // Null, or as x.
  const float *bias, *alpha, *gain;
  int64_t count;
  int channels;  // A multiple of four.
  float* out;
};

cudaError_t snake(const Snake& snake, cudaStream_t stream);

}  // namespace yue2
