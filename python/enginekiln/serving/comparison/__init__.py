"""Compares a patched engine with the same one without patches, for `enginekiln test`."""
