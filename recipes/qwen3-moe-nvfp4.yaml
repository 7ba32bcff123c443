# Serves Qwen3-30B-A3B with NVFP4 weights, on one RTX 5090 (sm120) or DGX Spark (sm121).
lane: vllm
model: nvidia/Qwen3-30B-A3B-NVFP4
args: [--max-model-len, 32768, --kv-cache-dtype, fp8]
modules: [nvfp4, fp8-kv]
