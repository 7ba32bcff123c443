"""GPU architectures, the GPU code inside libraries, and this machine's GPUs, for each vendor."""
