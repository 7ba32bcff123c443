"""Downloads pinned files from wherever the user's pip and conda settings point.

`pin` describes a file, `origins` knows where each kind of file comes from, and `store` keeps the
downloads by hash. `tools/bazel` and Bazel's repository rules run this package on the host's Python
(3.10 or later), so it imports only the standard library and what `bootstrap` installs.
"""
