"""The public rules, for BUILD files."""

load("//rules/private:architectures.bzl", _ARCHITECTURES = "ARCHITECTURES")
load("//rules/private:cuda_library.bzl", _cuda_library = "cuda_library")
load("//rules/private:engine_test.bzl", _engine_test = "engine_test")
load("//rules/private:engine_wheels.bzl", _engine_wheels = "engine_wheels")

ARCHITECTURES = _ARCHITECTURES
cuda_library = _cuda_library
engine_test = _engine_test
engine_wheels = _engine_wheels
