// The argument groups that several ops share.
#pragma once

#include <tuple>

#include "kernels/elementwise.h"
#include "kernels/torch/call.h"

namespace yue2 {

using Pair = std::tuple<Tensor, Tensor>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;
using MaybeTensor = std::optional<Tensor>;

constexpr float kInvSqrtBlock = 0.022097086912079608f;
constexpr int kWideRow = 3 * kHadamardBlock;

struct Rotation {
  const Tensor &perm, &signs, &boundaries;
  double act_eps;
  double inv_sqrt_block = kInvSqrtBlock;
  int64_t virtual_threads = 0;
};

// With `swiglu`, x is twice as wide as the rows that are quantized.
QuantizerInput quantizer_input(const Call& call, const char* name, const Tensor& x, int most_rows,
                               const MaybeTensor& gamma, double rms_eps, const Rotation& rotation,
                               bool swiglu = false);

// Makes the quantizer read x + h, and returns the tensor that gets that sum.
Tensor add_residual(const Call& call, QuantizerInput& input, const Tensor& x, const Tensor& h);

PackedWeight packed_weight(const Call& call, int width, const Tensor& packed_w,
                           const Tensor& row_norms, const Tensor& ac, const Tensor& wc, double asc,
                           double wsc);

// The first size of a tensor that must have the shape [positions, heads, 128].
int count_positions(const Call& call, const char* name, const Tensor& tensor, int heads);

// Cosines or sines: 64 a token.
const float* angles(const Call& call, const char* name, const Tensor& tensor, int tokens);

QkvDecode qkv_operands(const Call& call, const Tensor& qkv, const Tensor& q_gamma,
                       const Tensor& k_gamma, const Tensor& cos, const Tensor& sin,
                       const Tensor& positions, const Tensor& keys, const Tensor& values,
                       int64_t num_heads, double eps);

}  // namespace yue2
