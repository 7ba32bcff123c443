// Nothing is sorted. A first kernel scores every token and notes each chunk's best. In the
// second, the chunks bound the few candidates, tallies give the top-k and top-p
// cuts among them, and a Gumbel race draws one. Masses are integers and the noise depends on the
// token, so the result does not depend on the order in which threads find candidates.
#include "kernels/sampler.h"

#include <cuda/std/limits>

#include "kernels/blocks/bf16.cuh"
#include "kernels/blocks/launch.cuh"

namespace yue2 {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockTokens = 4 * kThreads;
constexpr int kIndexMask = (1 << kIndexBits) - 1;
// The likeliest token's mass. One below 2^-24 of it counts as none for top-p.
constexpr float kFullMass = 1 << 24;
constexpr float kInfinity = cuda::std::numeric_limits<float>::infinity();

using Key = unsigned long long;

struct Scratch {
  uint32_t* ranks;  // The scores as integers of the same order; 0 for a forbidden token.
  uint32_t* chunk_best;
  Key* candidates;  // Higher score first, then lower index, as a stable sort has them.
  int chunks;
};

__device__ uint32_t rank_of(float score) {
  if (!(fabsf(score) < kInfinity)) return 0;
  const uint32_t bits = __float_as_uint(score + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ float score_of(Key key) {
  const uint32_t rank = key >> kIndexBits;
  return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank);
}

__device__ float score(const Sampling& s, int index, int repeats) {
  const auto round = [&](float v) { return s.legacy ? bf(v) : v; };
  float v = widen(s.conditional[index]);
  if (s.unconditional) {
    const float base = widen(s.unconditional[index]);
    v = bf(base + bf(s.guidance * bf(v - base)));
  }
  if (repeats) {
    const float factor = round(powf(round(s.penalty), repeats));
    v = round(v < 0 ? v * factor : v / factor);
  }
  return s.temperature == 0 ? v : round(v / s.temperature);
}

// Each thread scores four neighbouring tokens, so each warp has one chunk.
__global__ void score_kernel(const __grid_constant__ Sampling s, Scratch scratch) {
  __shared__ int repeats[kBlockTokens];
  const int first = blockIdx.x * kBlockTokens;
  for (int i = threadIdx.x; i < kBlockTokens; i += kThreads) repeats[i] = 0;
  await_inputs();
  __syncthreads();
  const int step = max(min(*s.step, int64_t(s.capacity)), int64_t(0));
  for (int i = max(step - s.window, 0) + threadIdx.x; i < step; i += kThreads) {
    const int64_t token = s.history[i];
    const uint64_t index = (token == s.end_token ? s.end_index : token - s.first_token) - first;
    if (index < kBlockTokens) atomicAdd(repeats + index, 1);
  }
  __syncthreads();
  uint32_t ranks[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int index = first + 4 * threadIdx.x + i;
    const bool allowed = index < s.count && (index != s.end_index || step >= s.min_tokens);
    ranks[i] = allowed ? rank_of(score(s, index, repeats[index - first])) : 0;
  }
  const uint32_t best =
      __reduce_max_sync(kWholeWarp, max(max(ranks[0], ranks[1]), max(ranks[2], ranks[3])));
  const int chunk = (first + 4 * threadIdx.x) / kSamplerChunk;
  if (chunk >= scratch.chunks) return;
  reinterpret_cast<uint4*>(scratch.ranks + first)[threadIdx.x] = {ranks[0], ranks[1], ranks[2],
                                                                  ranks[3]};
  if (threadIdx.x % 32 == 0) scratch.chunk_best[chunk] = best;
}

// Reductions over the block, at one barrier each: they alternate between two buffers.
class Reducer {
 public:
  __device__ explicit Reducer(Key (&buffers)[2][kThreads / 32]) : buffers_(buffers) {}

  // Each thread's value is below 2^54.
  __device__ Key sum(Key v) {
    const Key low = __reduce_add_sync(kWholeWarp, uint32_t(v & 0x7ffffff));
    const Key high = __reduce_add_sync(kWholeWarp, uint32_t(v >> 27));
    return across_warps(low + (high << 27), [](Key a, Key b) { return a + b; });
  }

  __device__ Key largest(Key v) {
    const uint32_t high = __reduce_max_sync(kWholeWarp, uint32_t(v >> 32));
    const uint32_t low = __reduce_max_sync(kWholeWarp, v >> 32 == high ? uint32_t(v) : 0);
    return across_warps(Key(high) << 32 | low, [](Key a, Key b) { return max(a, b); });
  }

 private:
  template <class Combine>
  __device__ Key across_warps(Key v, Combine combine) {
    Key* buffer = buffers_[turn_ ^= 1];
    if (threadIdx.x % 32 == 0) buffer[threadIdx.x / 32] = v;
    __syncthreads();
    v = buffer[0];
#pragma unroll
    for (int warp = 1; warp < kThreads / 32; ++warp) v = combine(v, buffer[warp]);
    return v;
  }

  Key (&buffers_)[2][kThreads / 32];
  int turn_ = 0;
};

// The highest value, in bits [lowest_bit, 32 + kIndexBits), for which `reaches` holds; else 0.
template <class Test>
__device__ Key highest(int lowest_bit, Test reaches) {
  Key found = 0;
  for (int bit = 31 + kIndexBits; bit >= lowest_bit; --bit) {
    if (reaches(found | Key(1) << bit)) found |= Key(1) << bit;
  }
  return found;
}

// SplitMix64, as a counter-based generator.
__device__ Key mix(Key v) {
  v = (v ^ v >> 30) * 0xbf58476d1ce4e5b9;
  v = (v ^ v >> 27) * 0x94d049bb133111eb;
  return v ^ v >> 31;
}

__device__ float gumbel(Key seed, int step, int index) {
  const Key counter = (Key(step) << kIndexBits | index) + 1;
  const float uniform = ((mix(mix(seed) + counter * 0x9e3779b97f4a7c15) >> 32) + 0.5f) * 0x1p-32f;
  // The winners have small exponentials, where log1p keeps its precision.
  return -logf(-log1pf(-fminf(uniform, 1 - 0x1p-24f)));
}

__global__ void __launch_bounds__(kThreads)
    draw_kernel(const __grid_constant__ Sampling s, Scratch scratch) {
  __shared__ Key buffers[2][kThreads / 32];
  __shared__ uint32_t chunk_best[(1 << kIndexBits) / kSamplerChunk];
  __shared__ struct alignas(16) Peer {
    Key key, tally;
  } peers[kThreads];
  __shared__ int found;
  Reducer reduce(buffers);
  await_inputs();
  const int64_t step = *s.step;
  if (threadIdx.x == 0) found = 0;
  for (int c = threadIdx.x; c < scratch.chunks; c += kThreads)
    chunk_best[c] = scratch.chunk_best[c];
  const Key top_k = s.temperature == 0 ? 1 : s.top_k;

  // The k-th best of any disjoint groups' maxima is at most the k-th best score.
  Key bound;
  if (top_k <= kThreads / 2) {
    uint32_t best = 0;
    for (int c = threadIdx.x; c < scratch.chunks; c += kThreads) best = max(best, chunk_best[c]);
    peers[threadIdx.x].key = best;
    __syncthreads();
    int above = 0;
#pragma unroll 8
    for (const Peer& peer : peers) above += uint32_t(peer.key) >= best;
    bound = reduce.largest(above >= top_k ? Key(best) << kIndexBits : 0);
  } else {
    bound = highest(kIndexBits, [&](Key cut) {
      int above = 0;
      for (int c = threadIdx.x; c < scratch.chunks; c += kThreads)
        above += chunk_best[c] >= cut >> kIndexBits;
      return reduce.sum(above) >= top_k;
    });
  }
  const uint32_t least = max(uint32_t(bound >> kIndexBits), 1u);
  for (int c = threadIdx.x; c < scratch.chunks; c += kThreads) {
    if (chunk_best[c] < least) continue;
    for (int first = c * kSamplerChunk; first < (c + 1) * kSamplerChunk; first += 32) {
      uint4 quads[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) quads[i] = load_bits(scratch.ranks + first + 4 * i);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const uint4 quad = quads[i / 4];
        const uint32_t rank = i % 4 == 0   ? quad.x
                              : i % 4 == 1 ? quad.y
                              : i % 4 == 2 ? quad.z
                                           : quad.w;
        if (rank < least) continue;
        scratch.candidates[atomicAdd(&found, 1)] =
            Key(rank) << kIndexBits | (kIndexMask - first - i);
      }
    }
  }
  __syncthreads();

  // There is usually at most one candidate a thread, and that one stays in a register.
  const int count = found;
  const Key own = threadIdx.x < count ? scratch.candidates[threadIdx.x] : 0;
  const auto each = [&](Key cut, auto visit) {
    if (own && own >= cut) visit(own);
    for (int i = threadIdx.x + kThreads; i < count; i += kThreads) {
      if (const Key key = scratch.candidates[i]; key >= cut) visit(key);
    }
  };
  const auto largest_of = [&](Key cut, auto value) {
    Key best = 0;
    each(cut, [&](Key key) { best = max(best, value(key)); });
    return reduce.largest(best);
  };
  Key winner = largest_of(0, [](Key key) { return key; });
  if (s.temperature != 0 && count > 0) {
    // A tally holds a count of tokens above their total mass.
    constexpr int kMassBits = 43;
    const float best_score = score_of(winner);
    const auto tally_of = [&](Key key) {
      return Key(1) << kMassBits | uint32_t(kFullMass * __expf(score_of(key) - best_score));
    };
    const auto tally = [&](Key cut) {
      Key sum = 0;
      each(cut, [&](Key key) { sum += tally_of(key); });
      return reduce.sum(sum);
    };
    // With few candidates, each tallies those down to itself, and no bisection is needed.
    Key own_tally = 0;
    if (count <= kThreads) {
      peers[threadIdx.x] = {own, own ? tally_of(own) : 0};
      __syncthreads();
#pragma unroll 8
      for (int i = 0; i < count; ++i) {
        const Peer peer = peers[i];
        own_tally += peer.key >= own ? peer.tally : 0;
      }
    }
    const auto highest_cut = [&](auto enough) {
      if (count <= kThreads) return reduce.largest(enough(own_tally) ? own : 0);
      return highest(0, [&](Key at) { return enough(tally(at)); });
    };
    const auto mass = [](Key sum) { return sum & (Key(1) << kMassBits) - 1; };
    // Ties with the k-th score stay.
    Key cut = highest_cut([&](Key sum) { return sum >> kMassBits >= top_k; }) & ~Key(kIndexMask);
    if (s.top_p < 1) {
      // The last token to stay is the first that takes the mass over top_p.
      const Key limit = double(s.top_p) * mass(tally(cut)), keep = s.legacy ? 3 : 1;
      cut = max(
          cut, highest_cut([&](Key sum) { return mass(sum) > limit && sum >> kMassBits >= keep; }));
    }
    winner = largest_of(cut, [&](Key key) {
      const float noisy =
          score_of(key) - best_score + gumbel(s.seed, step, kIndexMask - (key & kIndexMask));
      return Key(rank_of(noisy)) << kIndexBits | (key & kIndexMask);
    });
  }
  if (threadIdx.x != 0) return;
  const int index = kIndexMask - (winner & kIndexMask);
  const int token = count == 0 || index == s.end_index ? s.end_token : s.first_token + index;
  *s.token = token;
  if (step >= 0 && step < s.capacity) s.history[step] = count ? token : -1;
  *s.step = step + 1;
}

}  // namespace

cudaError_t sample(const Sampling& sampling, int64_t* memory, cudaStream_t stream) {
  Scratch scratch;
  scratch.chunks = ceil_div(sampling.count, kSamplerChunk);
  scratch.ranks = reinterpret_cast<uint32_t*>(memory);
  scratch.chunk_best = scratch.ranks + scratch.chunks * kSamplerChunk;
  scratch.candidates = reinterpret_cast<Key*>(memory + scratch.chunks * kSamplerChunk);
  const unsigned blocks = ceil_div(sampling.count, kBlockTokens);
  const cudaError_t status = launch(score_kernel, {blocks, kThreads}, stream, sampling, scratch);
  return status ? status : launch(draw_kernel, {1, kThreads}, stream, sampling, scratch);
}

}  // namespace yue2
