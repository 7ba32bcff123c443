"""This machine's platform."""

load("@machine//:cpu.bzl", "CPU")

HOST_CONSTRAINTS = ["@platforms//cpu:" + CPU, "@platforms//os:linux"]
