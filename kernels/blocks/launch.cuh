// Launches that overlap the kernel before them, where the architecture allows it.
#pragma once

#include "kernels/types.h"

namespace yue2 {

// From Hopper on there are dependent launches, clusters and bulk prefetches. Each build holds
// one architecture, so the host code knows which.
#define YUE2_HOPPER_OR_LATER (__CUDA_ARCH_LIST__ >= 900)

// Kernels share an SM only if they split its memory alike. 100 KB holds two blocks of the W4A4
// product, and leaves the rest to L1, which holds the loads in flight. That is this share of the
// data centre GPUs' shared memory, and all of the others'.
constexpr int kArch = __CUDA_ARCH_LIST__ / 10;
constexpr int kSharedMemoryPercent = kArch == 80 ? 60 : kArch == 90 || kArch == 100 ? 43 : 100;

// Waits for the kernel before this one, and lets the next one start. So only neighbours overlap,
// and each finds one free place on every SM. Up to here a kernel may read weights and constants,
// and must write no global memory.
__device__ inline void await_inputs() {
#if YUE2_HOPPER_OR_LATER
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Starts a copy into L2. Both arguments are multiples of 16 bytes.
__device__ inline void prefetch(const void* start, int bytes) {
#if YUE2_HOPPER_OR_LATER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#else
  for (int at = 0; at < bytes; at += 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(start) + at));
  }
#endif
}

// Reads data that is used once, without displacing anything in L1.
__device__ inline uint4 load_streaming(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

inline int multiprocessors() {
  int device = 0, count = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

// Every supported GPU gives a block this much dynamic shared memory.
constexpr int kUsualSharedLimit = 98 * 1024;

struct Shape {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  unsigned cluster = 1;
};

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), Shape shape, cudaStream_t stream,
                   Arguments... arguments) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                       kSharedMemoryPercent);
  // A kernel always gets the same limit, so that threads that launch at once do not undo each
  // other.
  if (shape.shared_bytes > 0) {
    cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
        shape.shared_bytes > kUsualSharedLimit ? shape.shared_bytes : kUsualSharedLimit);
  }
  // Outside a graph the host is the bottleneck, so overlapping would gain nothing.
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream, &capture);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed =
      capture == cudaStreamCaptureStatusActive;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {shape.cluster, 1, 1};
  cudaLaunchConfig_t config = {shape.blocks, dim3(shape.threads), size_t(shape.shared_bytes),
                               stream, attributes};
  config.numAttrs = !YUE2_HOPPER_OR_LATER ? 0 : shape.cluster > 1 ? 2 : 1;
  cudaLaunchKernelEx(&config, kernel, arguments...);
  return cudaGetLastError();
}

}  // namespace yue2
