"""Finds patches that fit, and yet leave a module that is sure to fail when it is imported.

Nothing is imported or run. Whatever cannot be told from the source is taken to work.
"""
