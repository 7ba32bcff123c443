"""Checks an installed environment before launch, without importing from it."""
