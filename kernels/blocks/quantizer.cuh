// OrbitQuant's activation quantizer. A team of 256 threads makes one block of 2048 indices.
#pragma once

#include <type_traits>

#include "kernels/blocks/hadamard.cuh"

namespace yue2 {

template <int kBlocks>
struct alignas(16) QuantizerMemory {
  // Only narrow rows take a gamma, whose product stays in FP32.
  std::conditional_t<kBlocks == 1, float, Bf16> row[kBlocks * kHadamardBlock];
  float exchange[kHadamardBlock];
  float thread_squares[kTeamThreads];
  float warp_squares[2][8];  // Of the row as staged, and before gamma.
  float boundaries[16];
  int8_t symbols[16];
};

// Call `stage`, then `finish`, then sync_team before the next `stage`. The split lets a caller
// start loads of its own once the row's have arrived.
template <int kBlocks>
class Quantizer {
 public:
  static constexpr int kWidth = kBlocks * kHadamardBlock;

  __device__ Quantizer(const QuantizerInput& input, QuantizerMemory<kBlocks>& memory)
      : in_(input), memory_(memory), thread_(threadIdx.x % kTeamThreads) {}

  // The permutation spans the row, so all of it goes to shared memory. `symbols` says what to
  // emit for each index; null emits the index.
  __device__ void stage(int row, int block, const int8_t* symbols, bool write_sum) {
    const Bf16* x = in_.x[row] + 8 * thread_;
    const Bf16* other = in_.swiglu ? x + kWidth
                        : in_.addend.data ? in_.addend[row] + 8 * thread_ : nullptr;
    uint4 x_bits[kBlocks], other_bits[kBlocks], gamma_bits;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      x_bits[b] = load_bits(x + b * kHadamardBlock);
      if (other) other_bits[b] = load_bits(other + b * kHadamardBlock);
    }
    if (has_gamma()) gamma_bits = load_bits(in_.gamma + 8 * thread_);
    const int first = block * kHadamardBlock + 8 * thread_;
    sources_[0] = load_bits(in_.permutation + first);
    sources_[1] = load_bits(in_.permutation + first + 4);
    signs_ = *reinterpret_cast<const uint2*>(in_.signs + first);
    if (thread_ < 16) {
      const float boundary = in_.boundaries[min(thread_, 14)];
      memory_.symbols[thread_] = symbols ? symbols[thread_] : thread_;
      memory_.boundaries[thread_] = boundary;
    }

    float squares = 0, raw_squares = 0;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const int column = b * kHadamardBlock + 8 * thread_;
      Eight v = widen(x_bits[b]);
      if (in_.swiglu) {
        v = swiglu(v, widen(other_bits[b]));
      } else if (other) {
        v = add(v, widen(other_bits[b]));
        if (write_sum) store(in_.sum + row * kWidth + column, v);
      }
      if (has_gamma()) {
        raw_squares = sum_of_squares(v);
        const Eight gamma = widen(gamma_bits);
#pragma unroll
        for (int i = 0; i < 8; ++i) v[i] *= gamma[i];
      }
      squares = sum_of_squares(v, squares);
      store(memory_.row + column, v);
    }
    squares = lane_sum(squares);
    if (kBlocks == 1) raw_squares = lane_sum(raw_squares);
    if (thread_ % 32 == 0) {
      memory_.warp_squares[0][thread_ / 32] = squares;
      memory_.warp_squares[1][thread_ / 32] = raw_squares;
    }
  }

  // Writes the block's 2048 symbols to `out` in shared memory, and returns the row's norm.
  __device__ float finish(int8_t* out) {
    sync_team();
    const uint32_t sources[8] = {sources_[0].x, sources_[0].y, sources_[0].z, sources_[0].w,
                                 sources_[1].x, sources_[1].y, sources_[1].z, sources_[1].w};
    Eight v;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t sign = (i < 4 ? signs_.x : signs_.y) << (24 - 8 * (i % 4)) & 0x80000000;
      v[i] = __uint_as_float(__float_as_uint(staged(sources[i])) ^ sign);
    }
    const bool ordered = kBlocks == 1 && in_.virtual_threads && !has_gamma();
    const float norm = sqrtf(ordered ? ordered_squares(v) : tree_sum(load(memory_.warp_squares[0])));
    const float inverse = 1.0f / (norm + in_.norm_eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = __fmul_rn(v[i], inverse);
    hadamard(v, memory_.exchange);
    int8_t symbols[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) symbols[i] = memory_.symbols[index_of(v[i] * in_.inv_sqrt_block)];
#pragma unroll
    for (int i = 0; i < 8; ++i) out[thread_ + kTeamThreads * i] = symbols[i];
    if (!has_gamma()) return norm;
    return norm * rsqrtf(tree_sum(load(memory_.warp_squares[1])) / kWidth + in_.rms_eps);
  }

 private:
  __device__ bool has_gamma() const { return kBlocks == 1 && in_.gamma; }

  // The clamp keeps a faulty permutation inside the row.
  __device__ float staged(uint32_t column) const {
    const auto value = memory_.row[min(column, uint32_t(kWidth - 1))];
    if constexpr (kBlocks == 1) {
      return value;
    } else {
      return widen(value);
    }
  }

  // How many of the 15 boundaries lie strictly below the value.
  __device__ int index_of(float value) const {
    const float* b = memory_.boundaries;
    const bool upper = value > b[7];
    const float low = b[3], high = b[11];
    int index = (upper ? 8 : 0) + (value > (upper ? high : low) ? 4 : 0);
    index += value > b[index + 1] ? 2 : 0;
    return index + (value > b[index]);
  }

  // Virtual thread t accumulates permuted elements t, t + T, ...; a halving tree follows.
  __device__ float ordered_squares(const Eight& permuted) {
    store(memory_.exchange + 8 * thread_, permuted);
    sync_team();
    float chains[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = memory_.exchange[thread_ + kTeamThreads * i];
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
  QuantizerMemory<kBlocks>& memory_;
  const int thread_;
  uint4 sources_[2];
  uint2 signs_;
};

}  // namespace yue2
