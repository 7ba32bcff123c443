"""Replays a Dockerfile, unedited, on a throw-away copy of the engine."""
