__global__ void second() {}
