workspace(name = "enginekiln")

load("//rules:repositories.bzl", "engine_lane", "enginekiln_dependencies")

enginekiln_dependencies()

engine_lane(name = "vllm")

engine_lane(name = "vllm_0_22")

engine_lane(name = "vllm_0_35")

engine_lane(name = "sglang")

load("//third_party:development.bzl", "development_dependencies")

development_dependencies()
