// A thread block owns a run of 16-row weight tiles, and its 16 warps split each tile's columns.
//
// A layer's linears are so small that latency decides, so:
// - weights are prefetched into L2 while the previous kernel still runs;
// - each block quantizes the input for itself, which is quicker than a second launch; where
//   that is several blocks of 2048, a cluster shares the work;
// - the first weights travel to registers during the quantizer.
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
// Loads in flight, in tiles of 2048 columns. More would not fit the 64 registers that let the
// next kernel's block share the SM.
constexpr int kDepth = 3;
// A block prefetches this much, and streams the rest; more would push itself out of L2.
constexpr int kPrefetchBytes = 96 * 1024;
// Rows of codes are padded so that neighbouring rows start in different banks.
constexpr int kRowPadding = 16;

// One thread finishes each feature. Wide rows leave less shared memory for the sums.
constexpr int max_tiles(int blocks) { return blocks == 1 ? kThreads / kTileRows : 16; }

struct Plan {
  int tiles;  // Of the whole weight.
  int tiles_per_block;
  int cluster;
  int late_release;
};

template <int kBlocks>
struct Memory {
  static constexpr int kRowBytes = kBlocks * kHadamardBlock + kRowPadding;

  QuantizerMemory<kBlocks> teams[kTeams];
  float2 norms[kMaxRows];  // In x; the inbox carries eight bytes at a time.
  Inbox inbox;
  CodeTable table;  // Of the weights.

  __device__ int8_t* codes(int row) { return reinterpret_cast<int8_t*>(this + 1) + row * kRowBytes; }
  // [activation row][feature], after the codes of all rows.
  __device__ int* sums(int rows) { return reinterpret_cast<int*>(codes(rows)); }

  static int bytes(int rows, int tiles) {
    return sizeof(Memory) + rows * (kRowBytes + tiles * kTileRows * sizeof(int));
  }
};

// For SwiGLU a tile pairs 8 gate rows with their up rows. Rows past the end repeat the last.
__device__ int weight_row(const Product& p, int tile, int index) {
  if (p.swiglu) return tile * 8 + index % 8 + index / 8 * (p.weight.features / 2);
  return min(tile * kTileRows + index, p.weight.features - 1);
}

// Streams a block's weights through registers. A step is one tile by 2048 columns.
template <int kBlocks>
class WeightStream {
 public:
  static constexpr int kRowBytes = kBlocks * kHadamardBlock / 2;

  __device__ WeightStream(const Product& product, int first_tile, int tiles)
      : p_(product), first_tile_(first_tile), steps_(tiles * kBlocks) {}

  __device__ void start() {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) fetch(slot, slot);
  }

  __device__ void multiply(Memory<kBlocks>& memory, int rows, int features) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int8_t* codes = memory.codes(min(g, rows - 1)) + column();
    const CodeTable table = memory.table;
    PackedSums sums;
    for (int first = 0; first < steps_; first += kDepth) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        const int step = first + slot, block = slot % kBlocks;
        if (step >= steps_) break;
        sums.add(table, upper_[slot], lower_[slot],
                 reinterpret_cast<const uint4*>(codes + block * kHadamardBlock));
        fetch(slot, step + kDepth);
        if (block < kBlocks - 1) continue;
        int* out = memory.sums(rows) + 2 * t * features + step / kBlocks * kTileRows + g;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          if (2 * t + row >= rows) continue;
          atomicAdd(out + row * features, sums.at(0, row));
          atomicAdd(out + row * features + 8, sums.at(1, row));
        }
        sums = {};
      }
    }
  }

 private:
  static_assert(kDepth % kBlocks == 0, "a slot always holds the same block of columns");

  __device__ static int column() { return threadIdx.x / 32 * kWarpColumns + threadIdx.x % 4 * 32; }

  __device__ void fetch(int slot, int step) {
    if (step >= steps_) return;
    const int tile = first_tile_ + step / kBlocks, g = threadIdx.x % 32 / 4;
    const uint8_t* start = p_.weight.indices + (slot % kBlocks * kHadamardBlock + column()) / 2;
    upper_[slot] = load_streaming(start + size_t(weight_row(p_, tile, g)) * kRowBytes);
    lower_[slot] = load_streaming(start + size_t(weight_row(p_, tile, g + 8)) * kRowBytes);
  }

  const Product& p_;
  const int first_tile_, steps_;
  uint4 upper_[kDepth], lower_[kDepth];
};

// Fills `memory` with every row's codes and norm. The cluster's teams take turns.
template <int kBlocks>
__device__ void prepare(const QuantizerInput& input, const int8_t* symbols, int cluster,
                        Memory<kBlocks>& memory, WeightStream<kBlocks>& weights) {
  const int team = threadIdx.x / kTeamThreads, thread = threadIdx.x % kTeamThreads;
  const int rank = blockIdx.x & (cluster - 1), items = input.rows * kBlocks;
  Quantizer<kBlocks> quantizer(input, memory.teams[team]);
  const auto stage = [&](int item) {
    const int block = item % kBlocks;
    quantizer.stage(item / kBlocks, block, symbols, blockIdx.x < cluster && block == 0);
  };
  const auto finish = [&](int item) {
    const int row = item / kBlocks, block = item % kBlocks;
    int8_t* codes = memory.codes(row) + block * kHadamardBlock;
    if (cluster == 1) {
      const float norm = quantizer.finish(codes);
      if (block == 0 && thread == 0) memory.norms[row].x = norm;
      return;
    }
    // The staged row is no longer needed when the codes are ready.
    uint2* outbox = reinterpret_cast<uint2*>(memory.teams[team].row);
    const float norm = quantizer.finish(reinterpret_cast<int8_t*>(outbox));
    sync_team();
    const uint2 eight = outbox[thread];
#pragma unroll 1
    for (int to = 0; to < cluster; ++to) memory.inbox.send(to, codes + 8 * thread, eight);
    if (block == 0 && thread < cluster) {
      memory.inbox.send(thread, memory.norms + row, {__float_as_uint(norm), 0});
    }
  };
  int item = team * cluster + rank;
  for (; item + kTeams * cluster < items; item += kTeams * cluster) {
    stage(item);
    finish(item);
    sync_team();
  }
  // Weights wait for the last turn, since staging a row needs their registers.
  if (item < items) stage(item);
  weights.start();
  if (item < items) finish(item);
}

template <int kBlocks>
__device__ void prepare(const PackedRows& input, const int8_t* symbols, int,
                        Memory<kBlocks>& memory, WeightStream<kBlocks>& weights) {
  constexpr int kRowWords = kBlocks * kHadamardBlock / 8;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(input.indices);
  const uint4 codes = load_bits(symbols);
  weights.start();
  if (threadIdx.x < input.rows) memory.norms[threadIdx.x].x = input.norms[threadIdx.x];
  const CodeTable table(codes);
#pragma unroll 4
  for (int i = threadIdx.x; i < input.rows * kRowWords; i += kThreads) {
    reinterpret_cast<uint2*>(memory.codes(i / kRowWords))[i % kRowWords] = table.codes(words[i]);
  }
}

__device__ void prefetch_constants(const PackedRows&) {}
__device__ void prefetch_constants(const QuantizerInput& input) {
  if (input.gamma && blockIdx.x == 0) prefetch(input.gamma, kHadamardBlock * sizeof(Bf16));
}

template <int kBlocks, class Input>
__global__ void __launch_bounds__(kThreads, 2)
    w4a4_kernel(const __grid_constant__ Input input, const __grid_constant__ Product p, Plan plan) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Memory<kBlocks>*>(shared);
  constexpr int kRowBytes = WeightStream<kBlocks>::kRowBytes;
  const int thread = threadIdx.x, first_tile = blockIdx.x * plan.tiles_per_block;
  const int tiles = max(min(plan.tiles_per_block, plan.tiles - first_tile), 0);
  const int features = tiles * kTileRows;
  const int tile = first_tile + thread / kTileRows, index = thread % kTileRows;
  const int feature = weight_row(p, tile, index);

  if (!plan.late_release) release_next();
  if (thread < min(features, kPrefetchBytes / kRowBytes)) {
    prefetch(p.weight.indices + size_t(feature) * kRowBytes, kRowBytes);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p.weight.row_norms + feature));
  }
  if (thread == kThreads - 1) prefetch_constants(input);
  int* sums = memory.sums(input.rows);
  for (int i = thread; i < input.rows * features; i += kThreads) sums[i] = 0;
  if (plan.cluster > 1) memory.inbox.open(input.rows * (kBlocks * kHadamardBlock + sizeof(float2)));
  await_inputs();
  if (plan.late_release) release_next();

  // The last warp is the likeliest to have no row to quantize.
  if (thread == kThreads - 1) memory.table = CodeTable(load_bits(p.weight.weight_codes));
  WeightStream<kBlocks> weights(p, first_tile, tiles);
  prepare(input, p.weight.activation_codes, plan.cluster, memory, weights);
  Bf16 row_norm = 0, bias = 0;
  if (thread < features) {
    row_norm = p.weight.row_norms[feature];
    if (p.bias) bias = p.bias[feature];
  }
  __syncthreads();
  if (plan.cluster > 1) memory.inbox.wait();
  weights.multiply(memory, input.rows, features);
  __syncthreads();

  if (thread >= features) return;
  const unsigned tile_lanes = 0xffffu << (thread & kTileRows);
  for (int row = 0; row < input.rows; ++row) {
    const float sum = sums[row * features + thread];
    const float scale = memory.norms[row].x * widen(row_norm) * p.weight.scale;
    const float y = p.bias ? fmaf(sum, scale, widen(bias)) : sum * scale;
    if (p.swiglu) {
      const float up = __shfl_xor_sync(tile_lanes, y, 8);
      if (index < 8) p.out[row * (p.weight.features / 2) + feature] = narrow(swiglu(bf(y), bf(up)));
    } else if (tile * kTileRows + index < p.weight.features) {
      p.out[row * p.weight.features + feature] = narrow(y);
    }
  }
}

template <int kBlocks, class Input>
cudaError_t launch_product(const Input& input, const Product& product, int cluster,
                           cudaStream_t stream) {
  const int tiles = ceil_div(product.weight.features, kTileRows);
  // A layer's linears take one block an SM, and leave room for the next kernel. Heads take two.
  const int sms = std::max(multiprocessors() / cluster, 1) * cluster;
  const bool streams = ceil_div(tiles, sms) > max_tiles(kBlocks) / 4;
  const int resident = streams ? 2 * sms : sms;
  const int waves = ceil_div(tiles, resident * max_tiles(kBlocks));
  const Plan plan = {tiles, ceil_div(tiles, resident * waves), cluster, knob("Y_LATE", 0)};
  const unsigned blocks = ceil_div(ceil_div(tiles, plan.tiles_per_block), cluster) * cluster;
  const int bytes = Memory<kBlocks>::bytes(input.rows, plan.tiles_per_block);
  return launch(w4a4_kernel<kBlocks, Input>, {blocks, kThreads, bytes, unsigned(cluster)}, stream,
                input, product, plan);
}

}  // namespace

cudaError_t w4a4_gemv(const QuantizerInput& input, const Product& product, cudaStream_t stream) {
  const int items = input.rows * input.width / kHadamardBlock;
  int cluster = 1;
  while (cluster * kTeams < items && cluster < std::min(kMaxCluster, 4)) cluster *= 2;
  cluster = std::min(knob("Y_CLUSTER", cluster), kMaxCluster);
  return input.width == kHadamardBlock ? launch_product<1>(input, product, cluster, stream)
                                       : launch_product<3>(input, product, cluster, stream);
}

cudaError_t w4a4_gemv(const PackedRows& input, const Product& product, cudaStream_t stream) {
  return input.width == kHadamardBlock ? launch_product<1>(input, product, 1, stream)
                                       : launch_product<3>(input, product, 1, stream);
}

}  // namespace yue2
