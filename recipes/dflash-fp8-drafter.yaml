# Serves Qwen3.8-27B with a DFlash2 drafter from an FP8 checkpoint, on one H200 (sm90).
# It uses the patch quantized-dflash-drafter. The drafter is a third party's, and has block scales,
# which that patch's tests do not cover.
lane: vllm
model: Qwen/Qwen3.8-27B
args:
  - --speculative-config
  - '{"method": "dflash", "model": "tcclaviger/Qwen3.8-27B-DFlash2-FP8", "num_speculative_tokens": 7}'
modules: [fp8]
