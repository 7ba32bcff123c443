"""The public rules, for BUILD files."""

load("//rules/private:architectures.bzl", _ARCHITECTURES = "ARCHITECTURES")
load("//rules/private:engine_wheels.bzl", _engine_wheels = "engine_wheels")

ARCHITECTURES = _ARCHITECTURES
engine_wheels = _engine_wheels
