"""Compiles the C++ and CUDA sources that patches change, and links them into an engine's wheel."""
