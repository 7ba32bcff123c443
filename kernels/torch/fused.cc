// The ops of the `fused` folder.
#include "kernels/torch/quantize_op.h"
#include "kernels/w4a4.h"
#include "kernels/w8a8.h"

namespace yue2 {
namespace {

Triple rmsquant_add_op(const Tensor& x, const Tensor& h, const Tensor& gamma, const Tensor& perm,
                       const Tensor& signs, const Tensor& boundaries, double rms_eps,
                       double act_eps) {
  const Call call("rmsquant_add", "x", x);
  const Rotation rotation = {perm, signs, boundaries, act_eps};
  QuantizerInput input = quantizer_input(call, "x", x, kManyRows, gamma, rms_eps, rotation);
  Tensor sum = add_residual(call, input, x, h);
  auto [packed, norms] = run_quantizer(call, input);
  return {packed, norms, sum};
}

Pair wq_plain_op(const Tensor& x, const Tensor& perm, const Tensor& signs, const Tensor& boundaries,
                 double act_eps, double inv_sqrt_block, int64_t virtual_threads) {
  const Call call("wq_plain", "x", x);
  const Rotation rotation = {perm, signs, boundaries, act_eps, inv_sqrt_block, virtual_threads};
  return run_quantizer(call, quantizer_input(call, "x", x, kManyRows, {}, 0, rotation));
}

Pair wq_swiglu_op(const Tensor& gu, const Tensor& perm, const Tensor& signs,
                  const Tensor& boundaries, double act_eps, double inv_sqrt_block) {
  const Call call("wq_swiglu", "gu", gu);
  const Rotation rotation = {perm, signs, boundaries, act_eps, inv_sqrt_block};
  return run_quantizer(call, quantizer_input(call, "gu", gu, kManyRows, {}, 0, rotation, true));
}

// The second result is x + h, and is empty without an h.
Pair fused_gemv_op(const Tensor& x, const MaybeTensor& gamma, const Tensor& perm,
                   const Tensor& signs, const Tensor& boundaries, double rms_eps, double act_eps,
                   double inv_sqrt_block, const Tensor& packed_w, const Tensor& row_norms,
                   const Tensor& ac, const Tensor& wc, double asc, double wsc, const MaybeTensor& h,
                   int64_t virtual_threads, bool swiglu) {
  const Call call("fused_gemv", "x", x);
  const Rotation rotation = {perm, signs, boundaries, act_eps, inv_sqrt_block, virtual_threads};
  QuantizerInput input = quantizer_input(call, "x", x, kMaxRows, gamma, rms_eps, rotation);
  Product product = {packed_weight(call, input.width, packed_w, row_norms, ac, wc, asc, wsc)};
  const int features = product.weight.features;
  call.require(!swiglu || features % 16 == 0, "row_norms",
               "have a multiple of 16 elements for SwiGLU", row_norms);
  product.swiglu = swiglu;
  Tensor sum = h ? add_residual(call, input, x, *h) : call.allocate({0}, input.sum);
  Tensor result = call.allocate({input.rows, swiglu ? features / 2 : features}, product.out);
  if (prefers_two_launches(input)) {
    PackedRows packed;
    const Pair alive = run_quantizer(call, input, packed);
    call.check_launch(w4a4_gemv(packed, product, call.stream()));
  } else {
    call.check_launch(w4a4_gemv(input, product, call.stream()));
  }
  return {result, sum};
}

Tensor gemv_w4a4_op(const Tensor& packed, const Tensor& norms, const Tensor& packed_w,
                    const Tensor& row_norms, const Tensor& ac, const Tensor& wc, double asc,
                    double wsc, const MaybeTensor& bias) {
  const Call call("gemv_w4a4", "packed", packed);
  PackedRows input;
  input.width = 2 * call.width("packed", packed, {kHadamardBlock / 2, kWideRow / 2});
  input.rows = call.count_rows("packed", packed, kMaxRows);
  input.indices = call.dense<uint8_t>("packed", packed, packed.numel());
  input.norms = call.dense<float>("norms", norms, input.rows, sizeof(float));
  Product product = {packed_weight(call, input.width, packed_w, row_norms, ac, wc, asc, wsc)};
  if (bias) product.bias = call.dense<Bf16>("bias", *bias, product.weight.features, sizeof(Bf16));
  Tensor result = call.allocate({input.rows, product.weight.features}, product.out);
  call.check_launch(w4a4_gemv(input, product, call.stream()));
  return result;
}

// The limit keeps sums within 32 bits.
int int8_width(const Call& call, const char* name, const Tensor& tensor) {
  const int64_t width = tensor.sizes().back();
  call.require(width % kInt8WidthStep == 0 && width <= 1 << 16, name,
               "have a last dimension that is a multiple of 64, up to 65536", tensor);
  return width;
}

Pair quantize_rows_int8_op(const Tensor& x) {
  const Call call("quantize_rows_int8", "x", x);
  Int8Rows out = {nullptr, nullptr, call.count_rows("x", x, kManyRows), int8_width(call, "x", x)};
  const Rows input = call.rows("x", x);
  Pair result = {call.allocate({out.rows, out.width}, out.values),
                 call.allocate({out.rows}, out.scales)};
  call.check_launch(quantize_int8(input, out, call.stream()));
  return result;
}

Int8Rows int8_rows(const Call& call, const char* name, const Tensor& values,
                   const char* scales_name, const Tensor& scales, int most_rows, int width) {
  call.width(name, values, {width});
  const int rows = call.count_rows(name, values, most_rows);
  return {call.dense<int8_t>(name, values, values.numel()),
          call.dense<float>(scales_name, scales, rows, sizeof(float)), rows, width};
}

Tensor gemv_w8a8_op(const Tensor& q, const Tensor& s, const Tensor& rows, const Tensor& scale) {
  const Call call("gemv_w8a8", "q", q);
  const int width = int8_width(call, "q", q);
  const Int8Rows input = int8_rows(call, "q", q, "s", s, kMaxRows, width);
  const Int8Rows weight = int8_rows(call, "rows", rows, "scale", scale, 1 << 24, width);
  Bf16* out;
  Tensor result = call.allocate({input.rows, weight.rows}, out);
  call.check_launch(w8a8_gemv(input, weight, out, call.stream()));
  return result;
}

}  // namespace

#define YUE2_WEIGHT "Tensor packed_w, Tensor row_norms, Tensor ac, Tensor wc, float asc, float wsc"

STABLE_TORCH_LIBRARY(yue2_fused, m) {
  m.def("wq_rms" YUE2_RMSQUANT_SCHEMA);
  m.def("rmsquant_add(Tensor x, Tensor h, Tensor gamma, " YUE2_ROTATION
        ", float rms_eps, float act_eps) -> (Tensor, Tensor, Tensor)");
  m.def("wq_plain(Tensor x, " YUE2_ROTATION
        ", float act_eps, float inv_sqrt_block, int virtual_threads) -> (Tensor, Tensor)");
  m.def("wq_swiglu(Tensor gu, " YUE2_ROTATION
        ", float act_eps, float inv_sqrt_block) -> (Tensor, Tensor)");
  m.def("fused_gemv(Tensor x, Tensor? gamma, " YUE2_ROTATION
        ", float rms_eps, float act_eps, float inv_sqrt_block, " YUE2_WEIGHT
        ", Tensor? h, int virtual_threads, bool swiglu) -> (Tensor, Tensor)");
  m.def("gemv_w4a4(Tensor packed, Tensor norms, " YUE2_WEIGHT ", Tensor? bias) -> Tensor");
  m.def("quantize_rows_int8(Tensor x) -> (Tensor, Tensor)");
  m.def("gemv_w8a8(Tensor q, Tensor s, Tensor rows, Tensor scale) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(yue2_fused, CompositeExplicitAutograd, m) {
  m.impl("wq_rms", TORCH_BOX(&rmsquant_op));
  m.impl("rmsquant_add", TORCH_BOX(&rmsquant_add_op));
  m.impl("wq_plain", TORCH_BOX(&wq_plain_op));
  m.impl("wq_swiglu", TORCH_BOX(&wq_swiglu_op));
  m.impl("fused_gemv", TORCH_BOX(&fused_gemv_op));
  m.impl("gemv_w4a4", TORCH_BOX(&gemv_w4a4_op));
  m.impl("quantize_rows_int8", TORCH_BOX(&quantize_rows_int8_op));
  m.impl("gemv_w8a8", TORCH_BOX(&gemv_w8a8_op));
}

}  // namespace yue2
