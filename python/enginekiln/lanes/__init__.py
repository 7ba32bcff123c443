"""Finds releases, locks their runtimes, and reads and writes lanes.

A lane is one base release, the series of patches on it, and the exact packages that it runs with.
"""
