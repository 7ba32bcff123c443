# Serves DeepSeek-V4-Flash with plain FP8 pages, on four RTX PRO 6000 (sm120).
# It uses the patch deepseek-v4-swa-cache-blackwell, which brings no attention kernels. The server
# refuses to start until you have added yours to the lane, as that patch's page describes.
lane: vllm_0_22
model: deepseek-ai/DeepSeek-V4-Flash
args: [--tensor-parallel-size, 4, --kv-cache-dtype, fp8]
env: {VLLM_DEEPSEEK_V4_PLAIN_FP8_KV: 1}
