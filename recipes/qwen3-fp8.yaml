# Serves Qwen3-8B with block FP8 weights, on one H100 or H200 (sm90).
lane: vllm
model: Qwen/Qwen3-8B-FP8
args: [--max-model-len, 32768]
modules: [fp8]
