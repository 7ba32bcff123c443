"""Decides which steps build a lane's wheels, bundle and image, and runs them without Bazel."""
