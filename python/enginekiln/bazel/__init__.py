"""The program that Bazel's actions and repository rules run."""
