"""Checks an installed engine before launch, without importing anything from its environment."""
