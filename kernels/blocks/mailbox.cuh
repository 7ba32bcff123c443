// Values that blocks pass through global memory. The lowest bit of each word counts the writes to
// it, so a reader polls the data itself, with no fence and no grid barrier. One bit is enough:
// a word's next value depends on work that its readers do after reading this one.
#pragma once

#include "kernels/blocks/bf16.cuh"

namespace yue2 {

// Seconds of polling. It is a count and not a time, so a process that is switched out loses none.
constexpr int kPatience = 1 << 22;

struct Mailer {
  uint32_t tag;
  int32_t* stalled;

  __device__ void post(uint32_t* box, uint32_t word) const {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(box), "r"(word & ~1u | tag));
  }

  // The low value has one bit less, and is rounded to that.
  __device__ void post(uint32_t* box, float2 pair) const {
    const uint32_t low = min(__float_as_uint(fabsf(pair.x)) + 0x10000, 0x7fffffff) >> 16;
    post(box, uint32_t(narrow(pair.y)) << 16 | __float_as_uint(pair.x) >> 16 & 0x8000 | low);
  }

  // Waits for two words at each of `address(0)` to `address(kCount - 1)`. A whole warp calls this.
  template <int kCount, class Address>
  __device__ void collect(uint2 (&words)[kCount], Address address) const {
#pragma unroll 1
    for (int tries = 1;; ++tries) {
      uint32_t stale = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        asm volatile("ld.relaxed.gpu.global.v2.u32 {%0,%1}, [%2];"
                     : "=r"(words[i].x), "=r"(words[i].y)
                     : "l"(address(i)));
      }
#pragma unroll
      for (const uint2& word : words) {
        asm("lop3.b32 %0, %0, %1, %2, 0xf6;" : "+r"(stale) : "r"(word.x), "r"(tag));  // |= x ^ tag
        asm("lop3.b32 %0, %0, %1, %2, 0xf6;" : "+r"(stale) : "r"(word.y), "r"(tag));
      }
      if (!__any_sync(kWholeWarp, stale & 1)) break;
      if (tries % 1024 == 0 && __any_sync(kWholeWarp, tries == kPatience || gave_up())) {
        atomicExch(stalled, 1);
        __threadfence();
        break;
      }
    }
#pragma unroll
    for (uint2& word : words) word.x &= ~1u, word.y &= ~1u;
  }

  __device__ bool gave_up() const { return *static_cast<volatile int32_t*>(stalled); }
};

}  // namespace yue2
