// The ops of the `acoustic` folder.
#include "kernels/activations.h"

#include <tuple>

#include "kernels/torch/operands.h"

namespace yue2 {
namespace {

std::tuple<Tensor, Tensor> quantize_fp8_op(const Tensor& x, const MaybeTensor& gamma, double eps,
                                           bool swiglu) {
  const Call call("quantize_fp8", "x", x);
  const int span = swiglu ? 2 * kHadamardBlock : kHadamardBlock;
  Fp8Rows p;
  p.width = call.width("x", x, {span, 3 * span}) / span * kHadamardBlock;
  p.rows = call.count_rows("x", x, kManyRows);
  p.x = {call.dense<Bf16>("x", x, x.numel()), x.sizes().back()};
  p.gamma = gamma ? call.dense<Bf16>("gamma", *gamma, p.width) : nullptr;
  p.eps = eps;
  p.swiglu = swiglu;
  Tensor values = call.allocate({p.rows, p.width}, p.values);
  Tensor scales = call.allocate({p.rows, 1}, p.scales);
  call.check_launch(quantize_fp8(p, call.stream()));
  return {values, scales};
}

Tensor snake_op(const Tensor& x, const Tensor& bias, const MaybeTensor& residual,
                const Tensor& alpha, const Tensor& gain) {
  const Call call("snake", "x", x);
  const int64_t channels = x.sizes().back();
  call.require(x.numel() > 0 && channels % 4 == 0 && channels <= 1 << 24, "x",
               "have rows of a multiple of four channels, up to 2^24", x);
  Snake p;
  p.count = x.numel();
  p.channels = channels;
  p.x = call.dense<float>("x", x, p.count);
  p.bias = call.dense<float>("bias", bias, channels);
  p.residual = residual ? call.dense<float>("residual", *residual, p.count) : nullptr;
  p.alpha = call.dense<float>("alpha", alpha, channels);
  p.gain = call.dense<float>("gain", gain, channels);
  Tensor result = call.allocate(x.sizes().vec(), p.out);
  call.check_launch(snake(p, call.stream()));
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY(yue2_acoustic, m) {
  m.def("quantize_fp8(Tensor x, Tensor? gamma, float eps, bool swiglu) -> (Tensor, Tensor)");
  m.def("snake(Tensor(a!) x, Tensor bias, Tensor? residual, Tensor alpha, Tensor gain) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(yue2_acoustic, CompositeExplicitAutograd, m) {
  m.impl("quantize_fp8", TORCH_BOX(&quantize_fp8_op));
  m.impl("snake", TORCH_BOX(&snake_op));
}

}  // namespace yue2
