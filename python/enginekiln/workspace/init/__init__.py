"""Writes a user's own repository."""
