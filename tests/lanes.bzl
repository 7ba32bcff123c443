"""The tests of each lane on its own runtime, which takes 8 GB when it is installed."""

load(":pytest_test.bzl", "pytest_test")

PATCH_TESTS = {
    "sglang": ["patches/test_sglang_extra_cache.py"],
    "vllm": ["patches/test_dflash2_top_k.py", "patches/test_dflash_drafter.py"],
    "vllm_0_22": ["patches/test_deepseek_swa_cache.py", "patches/test_dflash_drafter.py"],
    "vllm_0_35": ["patches/test_dflash2_top_k.py", "patches/test_dflash2_top_k_shared_code.py"],
}

def lane_tests(name):
    """Declares the suite `name`: what can be checked of each installed bundle without a GPU.

    Args:
      name: The suite's name.
    """
    for lane, patch_tests in PATCH_TESTS.items():
        pytest_test(
            name = "%s_%s_test" % (name, lane),
            size = "enormous",
            srcs = native.glob(["lanes/*.py"]),
            data = ["patches/conftest.py"] + patch_tests,
            env = {"LANE": lane, "PATCH_TESTS": " ".join(patch_tests)},
            files = {
                "BUNDLE": "//:%s_bundle_sm90" % lane,
                "DRIVER": "//rules/private:libcuda.so",
                "UPSTREAM": "@upstream_%s_wheel//:files" % lane,
            },
            tags = ["manual", "exclusive"],
            deps = ["//benchmarks:engine_server"],
        )
    native.test_suite(name = name, tests = ["%s_%s_test" % (name, lane) for lane in PATCH_TESTS], tags = ["manual"])
