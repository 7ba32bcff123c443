// The arguments of the kernels, free of both CUDA's device code and torch.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace yue2 {

using Bf16 = uint16_t;

constexpr int kHadamardBlock = 2048;
constexpr int kHeadDim = 128;
constexpr int kKvHeads = 8;
constexpr int kMaxRows = 8;

// Rows of BF16 values with two levels of stride, as in the heads of a slice of qkv.
// Every row starts at a multiple of 16 bytes.
struct Rows {
  const Bf16* data = nullptr;
  int inner_count = 1;
  int64_t inner_stride = 0;
  int64_t outer_stride = 0;

  __host__ __device__ const Bf16* operator[](int row) const {
    return data + row / inner_count * outer_stride + row % inner_count * inner_stride;
  }
};

// Rows at one stride, whose addresses need no division.
struct EvenRows {
  const Bf16* data = nullptr;
  int64_t stride = 0;

  __host__ __device__ const Bf16* at(int row) const { return data + row * stride; }
};

// What the quantizer reads, and how it rotates it.
struct QuantizerInput {
  EvenRows x;
  int rows = 0;
  int width = 0;    // 2048 or 6144.
  EvenRows addend;  // If set, the input is bf(x + addend), which is also written to `sum`.
  Bf16* sum = nullptr;
  bool swiglu = false;          // x holds gate and up, and the input is their SwiGLU.
  const Bf16* gamma = nullptr;  // If set, an RMS norm is folded in. Width 2048 only.
  float rms_eps = 0;

  const int32_t* permutation = nullptr;
  const int8_t* signs = nullptr;
  const float* boundaries = nullptr;
  float norm_eps = 0;
  float inv_sqrt_block = 0;
  // 256 or 512 sums a plain row of 2048 in the order of OrbitQuant's block of that size.
  int virtual_threads = 0;
};

struct PackedRows {
  uint8_t* indices = nullptr;  // Two a byte, the even one in the low nibble.
  float* norms = nullptr;
  int rows = 0;
  int width = 0;
};

struct PackedWeight {
  const uint8_t* indices = nullptr;
  const Bf16* row_norms = nullptr;
  const int8_t* activation_codes = nullptr;
  const int8_t* weight_codes = nullptr;
  float scale = 0;  // The product of the two codes' scales.
  int features = 0;
};

}  // namespace yue2
