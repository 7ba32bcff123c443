#include "kernels/torch/operands.h"

namespace yue2 {
namespace {

EvenRows even(const Call& call, const char* name, const Tensor& tensor, Rows rows) {
  call.require(rows.inner_count * tensor.sizes().back() == tensor.numel(), name,
               "have rows at one stride; call .contiguous()", tensor);
  return {rows.data, rows.inner_stride};
}

}  // namespace

QuantizerInput quantizer_input(const Call& call, const char* name, const Tensor& x, int most_rows,
                               const MaybeTensor& gamma, double rms_eps, const Rotation& rotation,
                               bool swiglu) {
  QuantizerInput input;
  input.swiglu = swiglu;
  input.width = swiglu  ? call.width(name, x, {2 * kHadamardBlock, 2 * kWideRow}) / 2
                : gamma ? call.width(name, x, {kHadamardBlock})
                        : call.width(name, x, {kHadamardBlock, kWideRow});
  input.rows = call.count_rows(name, x, most_rows);
  input.x = even(call, name, x, call.rows(name, x));
  if (gamma) input.gamma = call.dense<Bf16>("gamma", *gamma, input.width);
  input.rms_eps = rms_eps;
  input.permutation = call.dense<int32_t>("perm", rotation.perm, input.width);
  input.signs = call.dense<int8_t>("signs", rotation.signs, input.width);
  input.boundaries = call.dense<float>("boundaries", rotation.boundaries, 15, sizeof(float));
  input.norm_eps = rotation.act_eps;
  input.inv_sqrt_block = rotation.inv_sqrt_block;
  const int64_t threads = rotation.virtual_threads;
  call.require(threads == 0 || threads == 256 || threads == 512, "virtual_threads",
               "be 256, 512, or 0 for the fastest order");
  input.virtual_threads = threads;
  return input;
}

Tensor add_residual(const Call& call, QuantizerInput& input, const Tensor& x, const Tensor& h) {
  input.addend = even(call, "h", h, call.rows_like("h", h, x));
  return call.allocate(x.sizes().vec(), input.sum);
}

PackedWeight packed_weight(const Call& call, int width, const Tensor& packed_w,
                           const Tensor& row_norms, const Tensor& ac, const Tensor& wc, double asc,
                           double wsc) {
  const int64_t features = row_norms.numel();
  call.require(features > 0 && features <= 1 << 24, "row_norms", "have 1 to 2^24 elements",
               row_norms);
  PackedWeight weight;
  weight.features = features;
  weight.row_norms = call.dense<Bf16>("row_norms", row_norms, features, sizeof(Bf16));
  weight.indices = call.dense<uint8_t>("packed_w", packed_w, features * width / 2);
  call.require(packed_w.dim() == 1 || packed_w.sizes().back() == width / 2, "packed_w",
               "be flat, or have one row for each row norm", packed_w);
  weight.activation_codes = call.dense<int8_t>("ac", ac, 16);
  weight.weight_codes = call.dense<int8_t>("wc", wc, 16);
  weight.scale = float(asc) * float(wsc);
  return weight;
}

int count_positions(const Call& call, const char* name, const Tensor& tensor, int heads) {
  const std::string shape = "have shape [positions, " + std::to_string(heads) + ", 128]";
  call.require(tensor.dim() == 3 && tensor.size(1) == heads && tensor.size(2) == kHeadDim, name,
               shape.c_str(), tensor);
  return call.count_rows(name, tensor, heads * kManyRows) / heads;
}

const float* angles(const Call& call, const char* name, const Tensor& tensor, int tokens) {
  call.width(name, tensor, {kHeadDim / 2});
  return call.dense<float>(name, tensor, int64_t(tokens) * kHeadDim / 2);
}

QkvDecode qkv_operands(const Call& call, const Tensor& qkv, const Tensor& q_gamma,
                       const Tensor& k_gamma, const Tensor& cos, const Tensor& sin,
                       const Tensor& positions, const Tensor& keys, const Tensor& values,
                       int64_t num_heads, double eps) {
  QkvDecode step = {};
  call.require(qkv.dim() == 3 && qkv.size(1) == 1, "qkv", "have shape [B, 1, width]", qkv);
  step.batch = call.count_rows("qkv", qkv, 1 << 15);
  call.require(keys.dim() == 4 && keys.size(0) == step.batch && keys.size(3) == kHeadDim &&
                   keys.numel() > 0 && keys.size(1) <= 1 << 24 && keys.size(2) <= 1024,
               "keys", "have shape [B, capacity, kv heads, 128]", keys);
  call.require(values.sizes().equals(keys.sizes()), "values", "have the shape of keys", values);
  call.require(num_heads > 0 && num_heads <= 1024, "num_heads", "be 1 to 1024");
  step.capacity = keys.size(1);
  step.kv_heads = keys.size(2);
  step.heads = num_heads;
  call.width("qkv", qkv, {(step.heads + 2 * step.kv_heads) * kHeadDim});
  step.qkv = call.rows("qkv", qkv);
  step.q_gamma = call.dense<Bf16>("q_gamma", q_gamma, kHeadDim);
  step.k_gamma = call.dense<Bf16>("k_gamma", k_gamma, kHeadDim);
  step.cos = angles(call, "cos", cos, step.batch);
  step.sin = angles(call, "sin", sin, step.batch);
  step.positions = call.dense<int64_t>("positions", positions, step.batch, sizeof(int64_t));
  step.keys = call.dense<Bf16>("keys", keys, keys.numel());
  step.values = call.dense<Bf16>("values", values, keys.numel());
  step.eps = eps;
  return step;
}

}  // namespace yue2
