"""Runs a patch script, unedited, against a throw-away copy of the engine."""
