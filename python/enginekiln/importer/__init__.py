"""Turns a diff, a script or an overlay folder into the next patch of a series."""
