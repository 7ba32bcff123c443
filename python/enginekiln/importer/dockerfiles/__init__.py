"""Imports a Dockerfile: replays it, unedited, on a temporary copy of the engine."""
