"""Builds patched LLM engine wheels, one per GPU architecture."""
