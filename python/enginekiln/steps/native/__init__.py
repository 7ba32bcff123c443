"""Works out how to compile vLLM's extensions, from upstream's own build files."""
