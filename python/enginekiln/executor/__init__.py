"""Runs a remote executor and cache for Bazel, out of BuildGrid, PostgreSQL, Redis and buildbox."""
