"""Imports a built container image into a lane: as patches, a lock, files and settings."""
