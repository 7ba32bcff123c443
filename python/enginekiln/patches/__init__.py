"""Diffs and series."""
