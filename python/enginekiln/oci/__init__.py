"""Reads container images: from a layout, an archive or a registry."""
