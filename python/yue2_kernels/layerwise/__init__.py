"""Kernels for single layers and projections, and the patches that put them into a model."""
