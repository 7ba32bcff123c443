"""Exports the functions of entries.py, which loads this folder's compiled library."""

from .entries import *  # noqa: F403
