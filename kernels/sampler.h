// Draws one token on the GPU, by the rules of public YuE2's sampler.
#pragma once

#include "kernels/types.h"

namespace yue2 {

// An index must fit the low bits of a sort key.
constexpr int kIndexBits = 18;
constexpr int kSamplerChunk = 128;

struct Sampling {
  // One phase's logits. Index i is token first_token + i, except that `end_index` is `end_token`.
  const Bf16* conditional;
  const Bf16* unconditional;  // Null without guidance.
  int count, first_token, end_index, end_token;

  float guidance, temperature, top_p, penalty;
  int top_k, window, min_tokens;
  bool legacy;  // Round every step to BF16, and keep three tokens whatever top_p says.
  uint64_t seed;

  int64_t* step;     // How many tokens `history` holds; advanced by one.
  int64_t* history;  // Gets the token, or -1 if no logit was finite.
  int capacity;
  int64_t* token;  // Gets the token too, or the end token in place of -1.
};

// In units of 8 bytes: the scores, their chunks' maxima, and the candidates.
constexpr int64_t sampler_scratch(int count) { return 2 * (count + kSamplerChunk); }

cudaError_t sample(const Sampling& sampling, int64_t* scratch, cudaStream_t stream);

}  // namespace yue2
