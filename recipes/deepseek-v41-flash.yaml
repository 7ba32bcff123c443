# Serves DeepSeek-V4.1-Flash on eight RTX PRO 6000 (sm120).
# It uses the patch sm120-extra-kv-cache-split.
lane: sglang
model: deepseek-ai/DeepSeek-V4.1-Flash
args: [--tp-size, 8, --ep-size, 8]
modules: [deepseek-v4]
