"""Architectures, and the GPU code inside libraries."""
