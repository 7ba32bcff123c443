// OrbitQuant's activation quantizer. A team of 256 threads makes one block of 2048 indices.
// Every block of a fused product runs this, so its instruction count is the product's latency.
#pragma once

#include <type_traits>

#include "kernels/blocks/hadamard.cuh"

namespace yue2 {

// The quantizer's constants in shared memory, in the form that costs least to use.
template <int kBlocks>
struct alignas(16) QuantizerTables {
  // Only narrow rows take a gamma, whose product stays in FP32.
  using Staged = std::conditional_t<kBlocks == 1, float, Bf16>;

  // For each permuted element, 16 bits: its byte offset in the staged row, plus 1 if negated.
  uint4 sources[kBlocks * kTeamThreads];
  uint4 gamma[kBlocks == 1 ? kTeamThreads : 1];
  // Pair i decides between indices 2i and 2i + 1; its symbols are one byte each.
  struct alignas(8) Pair {
    float boundary;
    uint32_t symbols;
  } pairs[8];
  float odd_boundaries[8];

  // The whole block calls this. `symbols` says what to emit for an index; null emits the index.
  template <int kThreads>
  __device__ void fill(const QuantizerInput& in, const int8_t* symbols) {
    const int thread = threadIdx.x;
    // The last threads have the least to do below.
    if (const int i = kThreads - 1 - thread; i < 8) {
      uint32_t both = 0x0100 + 0x0202 * i;
      if (symbols) both = reinterpret_cast<const uint16_t*>(symbols)[i];
      pairs[i] = {in.boundaries[2 * i], both};
      odd_boundaries[i] = in.boundaries[min(2 * i + 1, 14)];
    }
    if (const int i = kThreads - 1 - thread; kBlocks == 1 && in.gamma && i < kTeamThreads) {
      gamma[i] = load_bits(in.gamma + 8 * i);
    }
    // The clamp keeps a faulty permutation inside the row.
    const auto source = [](uint32_t column, uint32_t signs, int i) -> uint32_t {
      return min(column, kBlocks * kHadamardBlock - 1u) * sizeof(Staged) |
             (signs >> (8 * i + 7) & 1);
    };
#pragma unroll
    for (int first = 0; first < kBlocks * kTeamThreads; first += kThreads) {
      const int i = first + thread;
      if (i >= kBlocks * kTeamThreads) break;
      const uint4 a = load_bits(in.permutation + 8 * i), b = load_bits(in.permutation + 8 * i + 4);
      const uint2 s = *reinterpret_cast<const uint2*>(in.signs + 8 * i);
      sources[i] = {source(a.x, s.x, 0) | source(a.y, s.x, 1) << 16,
                    source(a.z, s.x, 2) | source(a.w, s.x, 3) << 16,
                    source(b.x, s.y, 0) | source(b.y, s.y, 1) << 16,
                    source(b.z, s.y, 2) | source(b.w, s.y, 3) << 16};
    }
  }

  // The index is how many boundaries lie strictly below the value. The low byte is its symbol.
  // The last step selects a value, not an address: ptxas 13.0 drops that conditional increment.
  __device__ uint32_t symbol_of(float value) const {
    const bool upper = value > odd_boundaries[3];
    const float low = odd_boundaries[1], high = odd_boundaries[5];
    int at = (upper ? 4 : 0) | (value > (upper ? high : low) ? 2 : 0);
    at |= value > odd_boundaries[at];
    const Pair pair = pairs[at];
    return value > pair.boundary ? pair.symbols >> 8 : pair.symbols;
  }
};

// One team's working memory. A wide row leaves no room for a second buffer, so it is reused.
template <int kBlocks>
struct alignas(16) QuantizerMemory {
  static constexpr int kFloats = kBlocks == 1 ? 2 * kHadamardBlock : kBlocks * kHadamardBlock / 2;

  float buffer[kFloats];
  float thread_squares[kBlocks == 1 ? kTeamThreads : 4];
  float warp_squares[2][8];  // Of the row as staged, and before gamma.

  __device__ auto* row() {
    return reinterpret_cast<typename QuantizerTables<kBlocks>::Staged*>(buffer);
  }
  __device__ float* exchange() { return buffer + kFloats - kHadamardBlock; }
  // 2048 bytes that are free for the result.
  __device__ uint2* spare() { return reinterpret_cast<uint2*>(buffer); }
};

// Call sync_team between two runs.
template <int kBlocks, bool kTakesSwiglu = false>
class Quantizer {
 public:
  static constexpr int kWidth = kBlocks * kHadamardBlock;

  __device__ Quantizer(const QuantizerInput& input, const QuantizerTables<kBlocks>& tables,
                       QuantizerMemory<kBlocks>& memory)
      : in_(input), tables_(tables), memory_(memory), thread_(threadIdx.x % kTeamThreads) {}

  // Writes the block's 2048 symbols to `out` in shared memory. Returns the row's norm, to the
  // team's first warp.
  __device__ float run(int row, int block, bool write_sum, int8_t* out) {
    stage(row, write_sum);
    const uint4 packed = tables_.sources[block * kTeamThreads + thread_];
    const uint32_t sources[4] = {packed.x, packed.y, packed.z, packed.w};
    sync_team();
    Eight v;
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = staged(sources[i / 2] >> 16 * (i % 2) & 0xfffe);
    const bool ordered = kBlocks == 1 && in_.virtual_threads && !has_gamma();
    const float norm =
        sqrtf(ordered ? ordered_squares(v) : tree_sum(load(memory_.warp_squares[0])));
    const uint32_t inverse = __float_as_uint(__frcp_rn(norm + in_.norm_eps));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t sign = sources[i / 2] << (i % 2 ? 15 : 31) & 0x80000000;
      v[i] = __fmul_rn(v[i], __uint_as_float(inverse ^ sign));
    }
    if (kBlocks > 1) sync_team();
    hadamard(v, memory_.exchange());
    uint32_t symbols[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) symbols[i] = tables_.symbol_of(v[i] * in_.inv_sqrt_block);
#pragma unroll
    for (int i = 0; i < 8; ++i) out[thread_ + kTeamThreads * i] = symbols[i];
    if (!has_gamma() || thread_ >= 32) return norm;
    return norm * rsqrtf(tree_sum(load(memory_.warp_squares[1])) / kWidth + in_.rms_eps);
  }

 private:
  __device__ bool has_gamma() const { return kBlocks == 1 && in_.gamma; }

  // The permutation spans the row, so all of it goes to shared memory.
  __device__ void stage(int row, bool write_sum) {
    const Bf16* x = in_.x.at(row) + 8 * thread_;
    uint4 bits[kBlocks];
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) bits[b] = load_bits(x + b * kHadamardBlock);
    if (kTakesSwiglu && in_.swiglu) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        bits[b] = narrow(swiglu(widen(bits[b]), load(x + kWidth + b * kHadamardBlock)));
      }
    } else if (in_.addend.data) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        const int column = b * kHadamardBlock + 8 * thread_;
        bits[b] = add(bits[b], load_bits(in_.addend.at(row) + column));
        if (write_sum) *reinterpret_cast<uint4*>(in_.sum + row * kWidth + column) = bits[b];
      }
    }
    float squares = 0;
    if constexpr (kBlocks == 1) {
      Eight v = widen(bits[0]);
      const float raw_squares = squares = sum_of_squares(v);
      if (has_gamma()) {
        const Eight gamma = widen(tables_.gamma[thread_]);
#pragma unroll
        for (int i = 0; i < 8; ++i) v[i] *= gamma[i];
        squares = sum_of_squares(v);
      }
      store(memory_.row() + 8 * thread_, v);
      // One tree serves both sums: the upper lanes take the raw one.
      const bool upper = thread_ & 16;
      squares = (upper ? raw_squares : squares) +
                __shfl_xor_sync(kWholeWarp, upper ? squares : raw_squares, 16);
      squares = lane_sum<16>(squares);
    } else {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        reinterpret_cast<uint4*>(memory_.row() + b * kHadamardBlock)[thread_] = bits[b];
        squares += sum_of_squares(widen(bits[b]));
      }
      squares = lane_sum(squares);
    }
    if (thread_ % 16 == 0) memory_.warp_squares[thread_ / 16 % 2][thread_ / 32] = squares;
  }

  __device__ float staged(uint32_t offset) const {
    const char* address = reinterpret_cast<const char*>(memory_.row()) + offset;
    if constexpr (kBlocks == 1) {
      return *reinterpret_cast<const float*>(address);
    } else {
      return widen(*reinterpret_cast<const Bf16*>(address));
    }
  }

  // Virtual thread t accumulates permuted elements t, t + T, ...; a halving tree follows.
  __device__ float ordered_squares(const Eight& permuted) {
    store(memory_.exchange() + 8 * thread_, permuted);
    sync_team();
    float chains[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = memory_.exchange()[thread_ + kTeamThreads * i];
      if (i % 2 && in_.virtual_threads == 2 * kTeamThreads) {
        chains[1] = fmaf(value, value, chains[1]);
      } else {
        chains[0] = fmaf(value, value, chains[0]);
      }
    }
    memory_.thread_squares[thread_] = chains[0] + chains[1];
    sync_team();
    Eight warps;
#pragma unroll
    for (int i = 0; i < 8; ++i) warps[i] = memory_.thread_squares[thread_ % 32 + 32 * i];
    return lane_sum(tree_sum(warps));
  }

  const QuantizerInput& in_;
  const QuantizerTables<kBlocks>& tables_;
  QuantizerMemory<kBlocks>& memory_;
  const int thread_;
};

}  // namespace yue2
