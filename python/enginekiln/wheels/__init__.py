"""Reads and writes wheels, and the manifest that enginekiln adds to each one that it builds."""
