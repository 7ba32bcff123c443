"""Reads container images from a layout, an archive, a registry, or Docker's or Podman's store.

Callers pass in a function that finds the programs crane and zstd, because `fetch`, which downloads
those, imports this package.
"""
