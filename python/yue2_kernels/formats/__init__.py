"""How weights and KV caches are stored, quantized and saved."""
