// A block takes one page, a warp one of its positions, and a lane four dimensions of that.
#include "kernels/pages.h"

#include "kernels/blocks/launch.cuh"
#include "kernels/blocks/page.cuh"

namespace yue2 {
namespace {

template <bool kInt8, bool kWrite>
__global__ void __launch_bounds__(32 * kPagePositions) copy_kernel(const PageCopy p) {
  using Format = Page<kInt8>;
  const int lane = threadIdx.x % 32, index = threadIdx.x / 32;
  const int position = blockIdx.x * kPagePositions + index;
  uint8_t* page = p.pages + (size_t(blockIdx.y) * p.page_count + blockIdx.x) * Format::kBytes;
  const size_t at = (size_t(position) * kKvHeads + blockIdx.y) * 32 + lane;
  uint2& key = reinterpret_cast<uint2*>(p.keys)[at];
  uint2& value = reinterpret_cast<uint2*>(p.values)[at];
  const Rotation rotation(lane);
  await_inputs();
  if (position >= p.positions) return;
  if constexpr (kWrite) {
    Format::store(page, index, false, kInt8 ? rotation(key) * kInvSqrtGroup : widen(key));
    Format::store(page, index, true, widen(value));
  } else {
    const uint2 stored = narrow(Format::load(page, index, false));
    key = kInt8 ? narrow(rotation.transposed(stored) * kInvSqrtGroup) : stored;
    value = narrow(Format::load(page, index, true));
  }
}

template <bool kWrite>
cudaError_t copy_pages(const PageCopy& copy, cudaStream_t stream) {
  const dim3 blocks(ceil_div(copy.positions, kPagePositions), kKvHeads);
  const auto kernel = copy.int8_cache ? copy_kernel<true, kWrite> : copy_kernel<false, kWrite>;
  return launch(kernel, {blocks, 32 * kPagePositions}, stream, copy);
}

}  // namespace

cudaError_t write_pages(const PageCopy& copy, cudaStream_t stream) {
  return copy_pages<true>(copy, stream);
}

cudaError_t read_pages(const PageCopy& copy, cudaStream_t stream) {
  return copy_pages<false>(copy, stream);
}

}  // namespace yue2
