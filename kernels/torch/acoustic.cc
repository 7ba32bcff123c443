// The ops of the `acoustic` folder.
#include "kernels/activations.h"

#include <tuple>

#include "kernels/fp8_attention.h"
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

Tensor widen_rows_op(const Tensor& values, const Tensor& scales, bool fp8) {
  const Call call("widen_rows", "values", values);
  ByteMatrix p;
  p.rows = call.count_rows("values", values, kManyRows);
  call.require(values.sizes().back() % 8 == 0 && values.sizes().back() <= 1 << 24, "values",
               "have rows of a multiple of eight bytes, up to 2^24", values);
  p.width = values.sizes().back();
  p.values = call.dense<uint8_t>("values", values, values.numel());
  p.scales = call.dense<float>("scales", scales, p.rows, sizeof(float));
  p.fp8 = fp8;
  Tensor result = call.allocate(values.sizes().vec(), p.out);
  call.check_launch(widen_rows(p, call.stream()));
  return result;
}

void pack_key_tiles_op(const Tensor& keys, const Tensor& values, const Tensor& tiles) {
  const Call call("pack_key_tiles", "keys", keys);
  const int positions = count_positions(call, "keys", keys, kKvHeads);
  const Bf16* k = call.dense<Bf16>("keys", keys, keys.numel());
  const Bf16* v = call.dense<Bf16>("values", values, keys.numel());
  const int64_t count = (positions + kTileKeys - 1) / kTileKeys;
  uint8_t* out = call.dense<uint8_t>("tiles", tiles, count * kKvHeads * kKeyTileBytes);
  call.check_launch(pack_key_tiles(k, v, positions, out, call.stream()));
}

Tensor attend_fp8_op(const Tensor& q, const Tensor& tiles) {
  const Call call("attend_fp8", "q", q);
  const int queries = count_positions(call, "q", q, 2 * kKvHeads);
  const Bf16* rows = call.dense<Bf16>("q", q, q.numel());
  call.width("tiles", tiles, {kKeyTileBytes});
  call.require(tiles.dim() == 3 && tiles.size(1) == kKvHeads, "tiles", "have 8 heads", tiles);
  const int count = call.count_rows("tiles", tiles, kManyRows) / kKvHeads;
  const uint8_t* packed = call.dense<uint8_t>("tiles", tiles, tiles.numel());
  Bf16* out;
  Tensor result = call.allocate(q.sizes().vec(), out);
  call.check_launch(attend_fp8(rows, queries, packed, count, out, call.stream()));
  return result;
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
  m.def("widen_rows(Tensor values, Tensor scales, bool fp8) -> Tensor");
  m.def("pack_key_tiles(Tensor keys, Tensor values, Tensor(a!) tiles) -> ()");
  m.def("attend_fp8(Tensor q, Tensor tiles) -> Tensor");
  m.def("snake(Tensor(a!) x, Tensor bias, Tensor? residual, Tensor alpha, Tensor gain) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(yue2_acoustic, CompositeExplicitAutograd, m) {
  m.impl("quantize_fp8", TORCH_BOX(&quantize_fp8_op));
  m.impl("widen_rows", TORCH_BOX(&widen_rows_op));
  m.impl("pack_key_tiles", TORCH_BOX(&pack_key_tiles_op));
  m.impl("attend_fp8", TORCH_BOX(&attend_fp8_op));
  m.impl("snake", TORCH_BOX(&snake_op));
}

}  // namespace yue2
