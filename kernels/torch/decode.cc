// The ops of the `decode` folder.
#include <algorithm>

#include "kernels/attention.h"
#include "kernels/sampler.h"
#include "kernels/torch/operands.h"

namespace yue2 {
namespace {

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
  m.def("attention_scratch_floats() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(yue2_decode, CompositeExplicitAutograd, m) {
  m.impl("attend", TORCH_BOX(&attend_op));
  m.impl("sample", TORCH_BOX(&sample_op));
  m.impl("attention_scratch_floats", TORCH_BOX(&attention_scratch_floats));
}

}  // namespace yue2
