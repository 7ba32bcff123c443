// A queue in shared memory. One warp fills its slots from global memory, as far ahead as there is
// room, and each reading warp takes every slot in turn.
#pragma once

#include "kernels/blocks/launch.cuh"

namespace yue2 {

constexpr int kMaxSlots = 12;

struct RingBarriers {
  uint64_t full[kMaxSlots], empty[kMaxSlots];
};

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Orders this thread's use of shared memory before that of a bulk copy or a warpgroup instruction.
__device__ inline void order_with_async_units() {
#if YUE2_HOPPER_OR_LATER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Each warp has its own copy, which holds its place. Data that is `kReadOnce` leaves L2 first.
template <int kSlotBytes, int kCopiesInFlight, bool kReadOnce>
class Ring {
 public:
  __device__ Ring(uint8_t* slots, int count, RingBarriers& barriers)
      : slots_(slots), count_(count), barriers_(shared_address(&barriers)) {}

  // By one thread, before a barrier of the block.
  __device__ void initialize(int reading_warps) const {
    for (int slot = 0; slot < count_; ++slot) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full(slot)),
                   "r"(YUE2_HOPPER_OR_LATER ? 1 : 32));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(empty(slot)),
                   "r"(32 * reading_warps));
    }
    order_with_async_units();
  }

  __device__ void fill(const uint8_t* source, int bytes) {
    wait(empty(slot_), lap_ ^ 1);
    if (const int earlier = slot_ - kCopiesInFlight; count_ > kCopiesInFlight) {
      wait(full(earlier < 0 ? earlier + count_ : earlier), earlier < 0 ? lap_ ^ 1 : lap_);
    }
    const uint32_t target = shared_address(slots_ + slot_ * kSlotBytes);
#if YUE2_HOPPER_OR_LATER
    uint64_t policy;
    if constexpr (kReadOnce) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
          "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1], %2, [%3], %4;" ::"r"(target),
          "l"(source), "r"(bytes), "r"(full(slot_)), "l"(policy)
          : "memory");
    }
#else
    // With a cache hint, ptxas 13.0 can make an illegal instruction of this copy.
    for (int at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target + at), "l"(source + at)
                   : "memory");
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(slot_)) : "memory");
#endif
    advance();
  }

  __device__ const uint8_t* front() const {
    wait(full(slot_), lap_);
    return slots_ + slot_ * kSlotBytes;
  }

  // A warp that read the slot only with warpgroup instructions needs no fence.
  __device__ void pop(bool fence = true) {
    // Without it the next copy can overtake this warp's last reads.
    if (fence) order_with_async_units();
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(empty(slot_))
                 : "memory");
    advance();
  }

 private:
  __device__ uint32_t full(int slot) const { return barriers_ + 8 * slot; }
  __device__ uint32_t empty(int slot) const { return full(kMaxSlots + slot); }

  __device__ void advance() {
    if (++slot_ == count_) slot_ = 0, lap_ ^= 1;
  }

  __device__ static void wait(uint32_t barrier, uint32_t parity) {
    uint32_t done;
    do {
      asm volatile(
#if YUE2_HOPPER_OR_LATER
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"
#else
          "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
#endif
          " selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(barrier), "r"(parity)
          : "memory");
    } while (!done);
  }

  uint8_t* slots_;
  int count_;
  uint32_t barriers_;
  int slot_ = 0;
  uint32_t lap_ = 0;
};

}  // namespace yue2
