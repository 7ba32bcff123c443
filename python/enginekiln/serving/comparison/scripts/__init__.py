"""Programs that run as single files on an engine's own Python, and import nothing of ours."""
