// One thread block, which is one team, makes each block of 2048 indices.
#include "kernels/quantize.h"

#include "kernels/blocks/launch.cuh"
#include "kernels/blocks/quantizer.cuh"

namespace yue2 {
namespace {

// Four bytes that each hold an index, as four nibbles.
__device__ uint32_t to_nibbles(uint32_t bytes) {
  return __byte_perm(bytes | bytes >> 4, 0, 0x4420);
}

template <int kBlocks>
__global__ void __launch_bounds__(kTeamThreads)
    quantize_kernel(const __grid_constant__ QuantizerInput input, PackedRows out) {
  __shared__ QuantizerMemory<kBlocks> memory;
  __shared__ QuantizerTables<kBlocks> tables;
  const int row = blockIdx.x / kBlocks, block = blockIdx.x % kBlocks;
  tables.template fill<kTeamThreads>(input, nullptr);
  __syncthreads();
  await_inputs();
  Quantizer<kBlocks, true> quantizer(input, tables, memory);
  const float norm =
      quantizer.run(row, block, block == 0, reinterpret_cast<int8_t*>(memory.spare()));
  sync_team();
  const uint2 eight = memory.spare()[threadIdx.x];
  reinterpret_cast<uint32_t*>(out.indices)[blockIdx.x * kTeamThreads + threadIdx.x] =
      to_nibbles(eight.x) | to_nibbles(eight.y) << 16;
  if (block == 0 && threadIdx.x == 0) out.norms[row] = norm;
}

}  // namespace

cudaError_t quantize(const QuantizerInput& input, PackedRows out, cudaStream_t stream) {
  const unsigned blocks = input.width / kHadamardBlock;
  const auto kernel = blocks == 1 ? quantize_kernel<1> : quantize_kernel<3>;
  return launch(kernel, {input.rows * blocks, kTeamThreads}, stream, input, out);
}

}  // namespace yue2
