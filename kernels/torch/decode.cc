// The ops of the `decode` folder.
#include <algorithm>

#include "kernels/attention.h"
#include "kernels/pages.h"
#include "kernels/rounding.h"
#include "kernels/sampler.h"
#include "kernels/token.h"
#include "kernels/torch/operands.h"

namespace yue2 {
namespace {

// The flag has a cache line of its own before the mail.
constexpr int kFlagWords = 32;
int64_t token_scratch_words() { return kFlagWords + kMaxRows * sizeof(Mail) / sizeof(int32_t); }

Tensor attend_op(const Tensor& qkv, const Tensor& q_gamma, const Tensor& k_gamma, const Tensor& cos,
                 const Tensor& sin, const Tensor& positions, const Tensor& keys,
                 const Tensor& values, int64_t num_heads, double eps, const Tensor& scratch) {
  const Call call("attend", "qkv", qkv);
  const QkvDecode step =
      qkv_operands(call, qkv, q_gamma, k_gamma, cos, sin, positions, keys, values, num_heads, eps);
  call.require(step.heads == kHeadsPerKv * step.kv_heads, "num_heads", "be twice the KV heads");
  float* memory = call.dense<float>("scratch", scratch,
                                    int64_t(step.batch) * step.kv_heads * kAttentionScratchFloats);
  Bf16* out;
  Tensor result = call.allocate({step.batch, 1, step.heads * kHeadDim}, out);
  call.check_launch(attend(step, memory, out, call.stream()));
  return result;
}

void sample_op(const Tensor& logits, int64_t first_token, int64_t end_index, int64_t end_token,
               double guidance, double temperature, int64_t top_k, double top_p, double penalty,
               int64_t window, int64_t min_tokens, bool legacy, int64_t seed, const Tensor& step,
               const Tensor& history, const Tensor& token) {
  const Call call("sample", "logits", logits);
  const auto bounded = [](int64_t v) { return int(std::clamp<int64_t>(v, 0, INT32_MAX)); };
  call.require(logits.dim() == 2 && logits.size(1) <= 1 << kIndexBits && logits.stride(1) == 1,
               "logits", "have shape [rows, up to 2^18] and a last stride of 1", logits);
  const int rows = call.count_rows("logits", logits, 2);
  call.check_type("logits", logits, Dtype::BFloat16);
  call.require(temperature >= 0, "temperature", "not be negative");
  call.require(top_k >= 1, "top_k", "be at least 1");
  call.require(top_p > 0, "top_p", "be above 0");
  call.require(penalty > 0, "penalty", "be above 0");
  Sampling s;
  s.conditional = static_cast<const Bf16*>(logits.data_ptr());
  s.unconditional = rows == 2 ? s.conditional + logits.stride(0) : nullptr;
  s.count = logits.size(1);
  s.first_token = bounded(first_token);
  s.end_index = bounded(end_index);
  s.end_token = bounded(end_token);
  s.guidance = guidance;
  s.temperature = temperature;
  s.top_p = top_p;
  s.penalty = penalty;
  s.top_k = bounded(top_k);
  s.window = bounded(window);
  s.min_tokens = bounded(min_tokens);
  s.legacy = legacy;
  s.seed = seed;
  s.capacity = bounded(history.numel());
  s.step = call.dense<int64_t>("step", step, 1, sizeof(int64_t));
  s.history = call.dense<int64_t>("history", history, s.capacity, sizeof(int64_t));
  s.token = call.dense<int64_t>("token", token, 1, sizeof(int64_t));
  int64_t* memory;
  const Tensor scratch = call.allocate({sampler_scratch(s.count)}, memory);
  call.check_launch(sample(s, memory, call.stream()));
}

Tensor decode_token_op(const Tensor& x, const Tensor& positions, const Tensor& angles,
                       const Tensor& tiles, const Tensor& gammas, const Tensor& cache, double eps,
                       const Tensor& scratch, int64_t max_blocks) {
  const Call call("decode_token", "x", x);
  Token t;
  call.width("x", x, {kHidden});
  t.rows = call.count_rows("x", x, kMaxRows);
  t.x = call.dense<Bf16>("x", x, x.numel());
  t.positions = call.dense<int64_t>("positions", positions, t.rows, sizeof(int64_t));
  t.int8_cache = call.width("cache", cache, {kBf16PageBytes, kInt8PageBytes}) == kInt8PageBytes;
  call.require(cache.dim() == 5 && cache.numel() > 0 && cache.size(0) == t.rows &&
                   cache.size(1) <= 1024 && cache.size(2) == kKvHeads && cache.size(3) <= 1 << 16 &&
                   cache.size(3) * kPagePositions % kCapacityStep == 0,
               "cache", "have shape [rows, layers, 8, a multiple of 4 pages, bytes]", cache);
  t.layers = cache.size(1);
  t.capacity = cache.size(3) * kPagePositions;
  t.cache = call.dense<uint8_t>("cache", cache, cache.numel());
  t.angles = call.dense<float>("angles", angles, t.capacity * kHeadDim);
  using F = WeightFormat;
  const int bytes = call.width("tiles", tiles,
                               {kTileBytes<F::kW4A8>, kTileBytes<F::kInt8>, kTileBytes<F::kBf16>});
  t.format = WeightFormat(bytes / kPieceCodeBytes);
  t.tiles = call.dense<uint8_t>("tiles", tiles, int64_t(t.layers) * kLayerTiles * bytes);
  call.require(t.format != F::kBf16 || !t.int8_cache, "cache", "be BF16, as the weights are");
  t.gammas = call.dense<Bf16>("gammas", gammas, t.layers * kLayerGammas);
  t.stalled = call.dense<int32_t>("scratch", scratch, token_scratch_words());
  t.mail = reinterpret_cast<Mail*>(t.stalled + kFlagWords);
  t.eps = eps;
  call.require(max_blocks >= 4, "max_blocks", "be at least 4");
  Tensor result = call.allocate(x.sizes().vec(), t.out);
  call.check_launch(decode_token(t, std::min<int64_t>(max_blocks, kUnits), call.stream()));
  return result;
}

void copy_pages_op(const Tensor& pages, const Tensor& keys, const Tensor& values, bool write) {
  const Call call(write ? "write_pages" : "read_pages", "pages", pages);
  PageCopy p;
  p.int8_cache = call.width("pages", pages, {kBf16PageBytes, kInt8PageBytes}) == kInt8PageBytes;
  p.positions = count_positions(call, "keys", keys, kKvHeads);
  call.require(pages.dim() == 3 && pages.size(0) == kKvHeads && pages.size(1) <= 1 << 16 &&
                   pages.size(1) * kPagePositions >= p.positions,
               "pages", "have shape [8, pages for all positions, bytes]", pages);
  p.page_count = pages.size(1);
  p.pages = call.dense<uint8_t>("pages", pages, pages.numel());
  p.keys = call.dense<Bf16>("keys", keys, keys.numel());
  p.values = call.dense<Bf16>("values", values, keys.numel());
  call.check_launch((write ? write_pages : read_pages)(p, call.stream()));
}

Pair round_group_op(const Tensor& values, const Tensor& steps, const Tensor& feedback) {
  const Call call("round_group", "values", values);
  GroupRounding p;
  const int width = call.width("values", values, {128});
  p.rows = call.count_rows("values", values, kManyRows);
  p.values = call.dense<float>("values", values, values.numel());
  p.steps = call.dense<float>("steps", steps, p.rows, sizeof(float));
  p.feedback = call.dense<float>("feedback", feedback, width * width);
  Tensor codes = call.allocate(values.sizes().vec(), p.codes);
  Tensor errors = call.allocate(values.sizes().vec(), p.errors);
  call.check_launch(round_group(p, call.stream()));
  return {codes, errors};
}

int64_t attention_scratch_floats() { return kAttentionScratchFloats; }

}  // namespace

STABLE_TORCH_LIBRARY(yue2_decode, m) {
  m.def(
      "attend(Tensor qkv, Tensor q_gamma, Tensor k_gamma, Tensor cos, Tensor sin, "
      "Tensor positions, Tensor(a!) keys, Tensor(b!) values, int num_heads, float eps, "
      "Tensor(c!) scratch) -> Tensor");
  m.def(
      "sample(Tensor logits, int first_token, int end_index, int end_token, float guidance, "
      "float temperature, int top_k, float top_p, float penalty, int window, int min_tokens, "
      "bool legacy, int seed, Tensor(a!) step, Tensor(b!) history, Tensor(c!) token) -> ()");
  m.def(
      "decode_token(Tensor x, Tensor positions, Tensor angles, Tensor tiles, Tensor gammas, "
      "Tensor(a!) cache, float eps, Tensor(b!) scratch, int max_blocks) -> Tensor");
  m.def("copy_pages(Tensor(a!) pages, Tensor(b!) keys, Tensor(c!) values, bool write) -> ()");
  m.def("round_group(Tensor values, Tensor steps, Tensor feedback) -> (Tensor, Tensor)");
  m.def("attention_scratch_floats() -> int");
  m.def("token_scratch_words() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(yue2_decode, CompositeExplicitAutograd, m) {
  m.impl("attend", TORCH_BOX(&attend_op));
  m.impl("sample", TORCH_BOX(&sample_op));
  m.impl("attention_scratch_floats", TORCH_BOX(&attention_scratch_floats));
  m.impl("copy_pages", TORCH_BOX(&copy_pages_op));
  m.impl("round_group", TORCH_BOX(&round_group_op));
  m.impl("decode_token", TORCH_BOX(&decode_token_op));
  m.impl("token_scratch_words", TORCH_BOX(&token_scratch_words));
}

}  // namespace yue2
