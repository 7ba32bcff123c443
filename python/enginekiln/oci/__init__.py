"""Reads container images from an OCI layout, a `docker save` archive or a registry.

Callers pass in a function that finds the programs crane and zstd, because `fetch`, which downloads
those, imports this package.
"""
