"""Reads, applies, merges and writes patches, and the ordered series that they form."""
