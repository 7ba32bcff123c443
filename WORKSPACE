workspace(name = "enginekiln")

load("//rules:repositories.bzl", "enginekiln_dependencies", "without_github")

enginekiln_dependencies()

load("@enginekiln_lanes//:lanes.bzl", "engine_lanes")

engine_lanes()

load("//third_party:development.bzl", "development_dependencies")

development_dependencies()

without_github()
