"""The token stages: prefill, one CUDA graph for each token, and sampling."""
