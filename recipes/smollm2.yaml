# A small chat model that any supported GPU can serve, to try the tools with.
lane: vllm
model: HuggingFaceTB/SmolLM2-135M-Instruct
