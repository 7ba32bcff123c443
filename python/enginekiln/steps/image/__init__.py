"""Builds OCI images from wheels and pinned conda packages, without a container runtime."""
