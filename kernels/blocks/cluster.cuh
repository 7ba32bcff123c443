// Lets the blocks of a cluster write into each other's shared memory.
#pragma once

#include "kernels/blocks/launch.cuh"

namespace yue2 {

// Larger clusters put two blocks on some SMs and none on others. Before Hopper there are no
// clusters, and an Inbox is plain stores and a barrier.
constexpr int kCluster = YUE2_HOPPER_OR_LATER ? 2 : 1;

// Counts the bytes that arrive in a block. A cluster barrier would do too, but its memory fence
// costs a microsecond.
class Inbox {
 public:
  // Every thread of the cluster calls this, before any sends. It synchronizes the block.
  __device__ void open(int bytes) {
#if YUE2_HOPPER_OR_LATER
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                       address(this))
                   : "memory");
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(this)),
                   "r"(bytes)
                   : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#else
    __syncthreads();
#endif
  }

  // Writes to the place in block `rank` that `local` has in this one.
  __device__ void send(int rank, void* local, uint2 v) {
#if YUE2_HOPPER_OR_LATER
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1,%2}, [%3];" ::"r"(
            remote(local, rank)),
        "r"(v.x), "r"(v.y), "r"(remote(this, rank))
        : "memory");
#else
    *static_cast<uint2*>(local) = v;
#endif
  }

  __device__ void wait() {
#if YUE2_HOPPER_OR_LATER
    asm volatile(
        "{ .reg .pred full;"
        "again: mbarrier.try_wait.parity.shared.b64 full, [%0], 0;"
        "@!full bra again; }" ::"r"(address(this))
        : "memory");
#else
    __syncthreads();
#endif
  }

 private:
  __device__ static uint32_t address(const void* local) { return __cvta_generic_to_shared(local); }

  __device__ static uint32_t remote(const void* local, int rank) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(local)), "r"(rank));
    return mapped;
  }

  uint64_t barrier_;
};

}  // namespace yue2
