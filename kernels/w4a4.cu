// A thread block owns a run of 16-row weight tiles, and its 16 warps split each tile's columns.
//
// A layer's linears are so small that latency decides, so:
// - while the previous kernel still runs, the first weights and the quantizer's constants travel
//   to registers, and the next weights to L2;
// - each pair of blocks quantizes the input for itself, which is quicker than a second launch.
#include "kernels/w4a4.h"

#include <algorithm>

#include "kernels/blocks/cluster.cuh"
#include "kernels/blocks/packed_dot.cuh"
#include "kernels/blocks/quantizer.cuh"

namespace yue2 {
namespace {

constexpr int kTeams = 2;
constexpr int kThreads = kTeams * kTeamThreads;
constexpr int kWarpColumns = kHadamardBlock / (kThreads / 32);
// Loads in flight, in steps of one tile by 2048 columns. More would not fit the 64 registers
// that let the next kernel's block share the SM.
constexpr int kDepth = 3;
// Steps that a block has in L2 before it starts; more would push each other out.
constexpr int kPrefetchSteps = 6;
// Rows of codes are padded so that neighbouring rows start in different banks.
constexpr int kRowPadding = 16;

// One thread fetches each feature's norm. Wide rows leave less shared memory for the sums.
constexpr int max_tiles(int blocks) { return blocks == 1 ? kThreads / kTileRows : 8; }

struct Plan {
  int tiles;  // Of the whole weight.
  int tiles_per_block;
  // Tile t holds 8 weight rows from t * tile_step, and 8 from `lower_half` further. For SwiGLU
  // those are gate rows and their up rows.
  int tile_step, lower_half;
  int last_row;
  int row_reciprocal;  // 2^16 / rows, rounded up.

  // Rows past the end repeat the last.
  __device__ int weight_row(int tile, int index) const {
    return min(tile * tile_step + index % 8 + index / 8 * lower_half, last_row);
  }
};

template <int kBlocks, class Input>
struct InputMemory {};

template <int kBlocks>
struct InputMemory<kBlocks, QuantizerInput> {
  QuantizerMemory<kBlocks> teams[kTeams];
  QuantizerTables<kBlocks> tables;
};

template <int kBlocks, class Input>
struct alignas(16) Memory : InputMemory<kBlocks, Input> {
  static constexpr int kRowBytes = kBlocks * kHadamardBlock + kRowPadding;

  CodeTable weight_codes;
  float2 norms[kMaxRows];  // In x; the inbox carries eight bytes at a time.
  Inbox inbox;
  Bf16 row_norms[max_tiles(kBlocks) * kTileRows];

  __device__ int8_t* codes(int row) {
    return reinterpret_cast<int8_t*>(this + 1) + row * kRowBytes;
  }
  // [tile][activation row][16], after the codes of all rows.
  __device__ int* sums(int rows) { return reinterpret_cast<int*>(codes(rows)); }

  static int bytes(int rows, int tiles) {
    return sizeof(Memory) + rows * (kRowBytes + tiles * kTileRows * sizeof(int));
  }
};

// Streams a block's weights through registers.
template <int kBlocks>
class WeightStream {
 public:
  static constexpr int kRowBytes = kBlocks * kHadamardBlock / 2;

  __device__ WeightStream(const uint8_t* indices, const Plan& plan, int first_tile, int tiles)
      : indices_(indices), plan_(plan), first_tile_(first_tile), steps_(tiles * kBlocks) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) fetch(slot, slot);
  }

  template <class Input>
  __device__ void multiply(Memory<kBlocks, Input>& memory, int rows) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const uint4* codes = reinterpret_cast<uint4*>(memory.codes(min(g, rows - 1)) + column());
    const CodeTable table = memory.weight_codes;
    int* out = memory.sums(rows) + 2 * t * kTileRows + g;
    PackedSums sums;
    for (int first = 0; first < steps_; first += kDepth) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        const int step = first + slot, block = slot % kBlocks;
        if (step >= steps_) break;
        sums.add(table, upper_[slot], lower_[slot], codes + block * kHadamardBlock / 16);
        fetch(slot, step + kDepth);
        if (block < kBlocks - 1) continue;
        if (2 * t < rows) {
          atomicAdd(out, sums.at(0, 0));
          atomicAdd(out + 8, sums.at(1, 0));
          if (2 * t + 1 < rows) {
            atomicAdd(out + kTileRows, sums.at(0, 1));
            atomicAdd(out + kTileRows + 8, sums.at(1, 1));
          }
        }
        out += rows * kTileRows;
        sums = {};
      }
    }
  }

 private:
  static_assert(kDepth % kBlocks == 0, "a slot always holds the same block of columns");

  __device__ static int column() { return threadIdx.x / 32 * kWarpColumns + threadIdx.x % 4 * 32; }

  __device__ void fetch(int slot, int step) {
    if (step >= steps_) return;
    const int row = (first_tile_ + step / kBlocks) * plan_.tile_step + threadIdx.x % 32 / 4;
    const uint8_t* start = indices_ + (slot % kBlocks * kHadamardBlock + column()) / 2;
    const auto at = [&](int wanted) {
      return start + size_t(uint32_t(min(wanted, plan_.last_row))) * kRowBytes;
    };
    upper_[slot] = load_streaming(at(row));
    lower_[slot] = load_streaming(at(row + plan_.lower_half));
  }

  const uint8_t* indices_;
  const Plan& plan_;
  const int first_tile_, steps_;
  uint4 upper_[kDepth], lower_[kDepth];
};

// Awaits the input, and fills `memory` with every row's codes and norm. The cluster's teams take
// turns.
template <int kBlocks>
__device__ void take_input(const QuantizerInput& input, const int8_t* symbols,
                           Memory<kBlocks, QuantizerInput>& memory) {
  // The shuffle tells the compiler that a warp's branches are uniform.
  const int team = __shfl_sync(kWholeWarp, threadIdx.x / kTeamThreads, 0);
  const int thread = threadIdx.x % kTeamThreads, items = input.rows * kBlocks;
  int item = team * kCluster + blockIdx.x % kCluster;
  Quantizer<kBlocks> quantizer(input, memory.tables, memory.teams[team]);
  memory.tables.template fill<kThreads>(input, symbols);
  memory.inbox.open(input.rows * (kBlocks * kHadamardBlock + sizeof(float2)));
  await_inputs();

  uint2* outbox = memory.teams[team].spare();
  for (; item < items; item += kTeams * kCluster) {
    const int row = item / kBlocks, block = item % kBlocks;
    const bool write_sum = blockIdx.x < kCluster && block == 0;
    const float norm = quantizer.run(row, block, write_sum, reinterpret_cast<int8_t*>(outbox));
    sync_team();
    const uint2 eight = outbox[thread];
    int8_t* codes = memory.codes(row) + block * kHadamardBlock + 8 * thread;
    for (int rank = 0; rank < kCluster; ++rank) memory.inbox.send(rank, codes, eight);
    if (block == 0 && thread < kCluster)
      memory.inbox.send(thread, memory.norms + row, {__float_as_uint(norm), 0});
    if (item + kTeams * kCluster < items) sync_team();
  }
  memory.inbox.wait();
}

template <int kBlocks>
__device__ void take_input(const PackedRows& input, const int8_t* symbols,
                           Memory<kBlocks, PackedRows>& memory) {
  constexpr int kRowWords = kBlocks * kHadamardBlock / 8;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(input.indices);
  const CodeTable table(load_bits(symbols));
  await_inputs();
  const float norm = input.norms[min(threadIdx.x, input.rows - 1u)];
#pragma unroll 4
  for (int i = threadIdx.x; i < input.rows * kRowWords; i += kThreads) {
    reinterpret_cast<uint2*>(memory.codes(i / kRowWords))[i % kRowWords] = table.codes(words[i]);
  }
  if (threadIdx.x < input.rows) memory.norms[threadIdx.x].x = norm;
  __syncthreads();
}

template <int kBlocks, class Input>
__global__ void __launch_bounds__(kThreads, 2)
    w4a4_kernel(const __grid_constant__ Input input, const __grid_constant__ Product p,
                const __grid_constant__ Plan plan) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Memory<kBlocks, Input>*>(shared);
  constexpr int kRowBytes = WeightStream<kBlocks>::kRowBytes;
  const int thread = threadIdx.x, index = thread % kTileRows, rows = input.rows;
  const int first_tile = blockIdx.x * plan.tiles_per_block;
  const int tiles = max(min(plan.tiles_per_block, plan.tiles - first_tile), 0);

  Bf16 row_norm = 0;
  if (const int tile = thread / kTileRows; tile < tiles) {
    const int row = plan.weight_row(first_tile + tile, index);
    row_norm = p.weight.row_norms[row];
    if (tile * kBlocks >= kDepth && tile * kBlocks < kPrefetchSteps) {
      prefetch(p.weight.indices + size_t(row) * kRowBytes, kRowBytes);
    }
  }
  const uint4 weight_codes = load_bits(p.weight.weight_codes);
  WeightStream<kBlocks> weights(p.weight.indices, plan, first_tile, tiles);
  int* sums = memory.sums(rows);
#pragma unroll 1
  for (int i = thread; i < tiles * rows * kTileRows; i += kThreads) sums[i] = 0;
  if (thread < tiles * kTileRows) memory.row_norms[thread] = row_norm;
  if (thread == kThreads - 1) memory.weight_codes = CodeTable(weight_codes);

  take_input(input, p.weight.activation_codes, memory);
  weights.multiply(memory, rows);
  __syncthreads();

  // Sixteen lanes finish one tile for one row.
#pragma unroll 1
  for (int unit = thread / kTileRows; unit < tiles * rows; unit += kThreads / kTileRows) {
    const int tile = unit * plan.row_reciprocal >> 16, row = unit - tile * rows;
    const int feature = plan.weight_row(first_tile + tile, index);
    const float sum = sums[unit * kTileRows + index];
    const float scale =
        memory.norms[row].x * widen(memory.row_norms[tile * kTileRows + index]) * p.weight.scale;
    const float y = p.bias ? fmaf(sum, scale, widen(p.bias[feature])) : sum * scale;
    if (p.swiglu) {
      const float up = __shfl_xor_sync(0xffffu << (thread & kTileRows), y, 8);
      if (index < 8) p.out[row * plan.lower_half + feature] = narrow(swiglu(bf(y), bf(up)));
    } else if ((first_tile + tile) * kTileRows + index < p.weight.features) {
      p.out[row * p.weight.features + feature] = narrow(y);
    }
  }
}

template <int kBlocks, class Input>
cudaError_t launch_product(const Input& input, const Product& product, cudaStream_t stream) {
  constexpr int cluster = std::is_same_v<Input, QuantizerInput> ? kCluster : 1;
  const int features = product.weight.features, tiles = ceil_div(features, kTileRows);
  // A layer's linears take one block an SM, and leave room for the next kernel. Heads take two.
  const int sms = std::max(multiprocessors() / cluster, 1) * cluster;
  const bool streams = ceil_div(tiles, sms) * kBlocks > 2 * kPrefetchSteps;
  const int resident = streams ? 2 * sms : sms;
  const int waves = ceil_div(tiles, resident * max_tiles(kBlocks));
  const Plan plan = {tiles,
                     ceil_div(tiles, resident * waves),
                     product.swiglu ? 8 : kTileRows,
                     product.swiglu ? features / 2 : 8,
                     features - 1,
                     ceil_div(1 << 16, input.rows)};
  const unsigned blocks = ceil_div(ceil_div(tiles, plan.tiles_per_block), cluster) * cluster;
  const int bytes = Memory<kBlocks, Input>::bytes(input.rows, plan.tiles_per_block);
  return launch(w4a4_kernel<kBlocks, Input>, {blocks, kThreads, bytes, unsigned(cluster)}, stream,
                input, product, plan);
}

}  // namespace

bool prefers_two_launches(const QuantizerInput& input) {
  // Each block quantizes up to three blocks of 2048 in the time of a second launch.
  return input.rows * input.width / kHadamardBlock > 3 * kCluster;
}

cudaError_t w4a4_gemv(const QuantizerInput& input, const Product& product, cudaStream_t stream) {
  return input.width == kHadamardBlock ? launch_product<1>(input, product, stream)
                                       : launch_product<3>(input, product, stream);
}

cudaError_t w4a4_gemv(const PackedRows& input, const Product& product, cudaStream_t stream) {
  return input.width == kHadamardBlock ? launch_product<1>(input, product, stream)
                                       : launch_product<3>(input, product, stream);
}

}  // namespace yue2
