"""Errors, files and processes, for every other package.

It imports only the standard library, because it runs on the host's Python before anything is
installed.
"""
