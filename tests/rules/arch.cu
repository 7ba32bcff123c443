__global__ void nothing() {}

int compiled_architecture() { return __CUDA_ARCH_LIST__; }
