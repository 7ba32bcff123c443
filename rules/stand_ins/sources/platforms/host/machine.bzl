"""Asks which CPU this Linux machine has."""

def _machine_impl(ctx):
    ctx.file("BUILD.bazel")
    ctx.file("cpu.bzl", "CPU = %r\n" % ctx.os.arch.replace("amd64", "x86_64"))

machine = repository_rule(implementation = _machine_impl)
