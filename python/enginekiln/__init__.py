"""Builds patched LLM engine wheels, one per GPU architecture."""

__version__ = "0.2.0"
