"""Turns a Dockerfile, a diff, a script or an overlay folder into the next patches of a series."""
