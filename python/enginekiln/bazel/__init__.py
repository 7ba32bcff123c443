"""The program that all of Bazel's actions run, and the code that writes the graph as targets."""
