// The ops of the `fast` folder.
#include "kernels/elementwise.h"
#include "kernels/torch/operands.h"

namespace yue2 {
namespace {

Tensor rmsnorm_op(const Tensor& x, const Tensor& gamma, double eps, const MaybeTensor& h) {
  const Call call("rmsnorm", "x", x);
  const int width = call.width("x", x, {kHeadDim, kHadamardBlock});
  const int rows = call.count_rows("x", x, kManyRows);
  const Rows input = call.rows("x", x), addend = h ? call.rows_like("h", *h, x) : Rows();
  const Bf16* scale = call.dense<Bf16>("gamma", gamma, width);
  Bf16* out;
  Tensor result = call.allocate(x.sizes().vec(), out);
  call.check_launch(rmsnorm(input, addend, scale, eps, rows, width, out, call.stream()));
  return result;
}

Tensor rope_op(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const Call call("rope", "x", x);
  call.require(x.dim() == 4 && x.size(3) == kHeadDim, "x", "have shape [B, T, heads, 128]", x);
  const int rows = call.count_rows("x", x, kManyRows), heads = x.size(2);
  const Rows input = call.rows("x", x);
  const float* cosines = angles(call, "cos", cos, rows / heads);
  const float* sines = angles(call, "sin", sin, rows / heads);
  Bf16* out;
  Tensor result = call.allocate(x.sizes().vec(), out);
  call.check_launch(rope(input, cosines, sines, rows, heads, out, call.stream()));
  return result;
}

Tensor swiglu_op(const Tensor& gu) {
  const Call call("swiglu", "gu", gu);
  const int rows = call.count_rows("gu", gu, kManyRows);
  const int64_t both = gu.sizes().back();
  call.require(both % 16 == 0 && both <= 1 << 24, "gu",
               "have a last dimension that is a multiple of 16, up to 2^24", gu);
  const Rows input = call.rows("gu", gu);
  Bf16* out;
  Tensor result = call.allocate(with_width(gu, both / 2), out);
  call.check_launch(swiglu(input, rows, both / 2, out, call.stream()));
  return result;
}

Tensor qkv_decode_op(const Tensor& qkv, const Tensor& q_gamma, const Tensor& k_gamma,
                     const Tensor& cos, const Tensor& sin, const Tensor& positions,
                     const Tensor& keys, const Tensor& values, int64_t num_heads, double eps) {
  const Call call("qkv_decode", "qkv", qkv);
  const QkvDecode step =
      qkv_operands(call, qkv, q_gamma, k_gamma, cos, sin, positions, keys, values, num_heads, eps);
  Bf16* q;
  Tensor result = call.allocate({step.batch, 1, step.heads, kHeadDim}, q);
  call.check_launch(qkv_decode(step, q, call.stream()));
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY(yue2_fast, m) {
  m.def("rmsnorm(Tensor x, Tensor gamma, float eps, Tensor? h) -> Tensor");
  m.def("rope(Tensor x, Tensor cos, Tensor sin) -> Tensor");
  m.def("swiglu(Tensor gu) -> Tensor");
  m.def(
      "qkv_decode(Tensor qkv, Tensor q_gamma, Tensor k_gamma, Tensor cos, Tensor sin, "
      "Tensor positions, Tensor(a!) keys, Tensor(b!) values, int num_heads, float eps) -> Tensor");
}

// For every device, so that a tensor on the wrong one gets our message.
STABLE_TORCH_LIBRARY_IMPL(yue2_fast, CompositeExplicitAutograd, m) {
  m.impl("rmsnorm", TORCH_BOX(&rmsnorm_op));
  m.impl("rope", TORCH_BOX(&rope_op));
  m.impl("swiglu", TORCH_BOX(&swiglu_op));
  m.impl("qkv_decode", TORCH_BOX(&qkv_decode_op));
}

}  // namespace yue2
