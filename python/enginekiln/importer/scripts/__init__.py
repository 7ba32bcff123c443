"""Runs a user's patch script, unedited, in a sandbox with a temporary copy of the engine."""
