"""Downloads pinned files from wherever the user's pip and conda settings point.

This runs on the host's Python (3.10 or later) before anything is installed, so it uses the
standard library, and asks the clients themselves for their settings.
"""
