template <int N>
__global__ void product(int* out) {
  for (int i = 0; i < 64; ++i) out[i] = out[i + 64] * N + out[i + 128] / (i + N);
}

template __global__ void product<3>(int*);
