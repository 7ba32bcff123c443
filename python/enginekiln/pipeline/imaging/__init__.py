"""Builds images without Bazel, through the same steps and to the same bytes."""
