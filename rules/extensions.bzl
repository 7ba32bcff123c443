"""The public extension, for MODULE.bazel files."""

load("//rules/private/repositories:extension.bzl", _enginekiln = "enginekiln")

enginekiln = _enginekiln
