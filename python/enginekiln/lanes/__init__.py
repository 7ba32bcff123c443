"""Lanes, targets and locks."""
