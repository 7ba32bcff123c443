"""Errors, files and processes. It uses the standard library alone, as `fetch` needs it."""
