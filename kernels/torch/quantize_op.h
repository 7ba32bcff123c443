// Runs the quantizer into new tensors: packed indices, and norms.
#pragma once

#include "kernels/quantize.h"
#include "kernels/torch/operands.h"

namespace yue2 {

inline Pair run_quantizer(const Call& call, const QuantizerInput& input, PackedRows& out) {
  out = {nullptr, nullptr, input.rows, input.width};
  Pair result = {call.allocate({input.rows, input.width / 2}, out.indices),
                 call.allocate({input.rows}, out.norms)};
  call.check_launch(quantize(input, out, call.stream()));
  return result;
}

inline Pair run_quantizer(const Call& call, const QuantizerInput& input) {
  PackedRows out;
  return run_quantizer(call, input, out);
}

inline Pair rmsquant_op(const Tensor& x, const Tensor& gamma, const Tensor& perm,
                        const Tensor& signs, const Tensor& boundaries, double rms_eps,
                        double act_eps) {
  const Call call("rmsquant", "x", x);
  const Rotation rotation = {perm, signs, boundaries, act_eps};
  return run_quantizer(call, quantizer_input(call, "x", x, kManyRows, gamma, rms_eps, rotation));
}

}  // namespace yue2

#define YUE2_ROTATION "Tensor perm, Tensor signs, Tensor boundaries"
#define YUE2_RMSQUANT_SCHEMA \
  "(Tensor x, Tensor gamma, " YUE2_ROTATION ", float rms_eps, float act_eps) -> (Tensor, Tensor)"
