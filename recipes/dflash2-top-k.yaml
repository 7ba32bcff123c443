# Serves Qwen3.8-27B with a DFlash2 drafter that keeps 24 candidates, on one H200 (sm90).
# It uses the patch dflash2-selector-top-k.
lane: vllm
model: Qwen/Qwen3.8-27B
args:
  - --speculative-config
  - '{"method": "dflash", "model": "incoai/Qwen3.8-27B-DFlash2", "num_speculative_tokens": 7}'
env: {RADIANCE_DFLASH_SELECTOR_TOPK: 24}
