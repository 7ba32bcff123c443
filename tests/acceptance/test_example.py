import runpy
import zipfile


def test_another_workspace_builds_its_own_lane(clone, tmp_path, monkeypatch):
    checkout = clone()
    example = checkout.root / "examples/own_lane"
    try:
        checkout.run("tools/bazel", "build", "//:my_vllm_wheel_sm120", "--disk_cache=", cwd=example)
        (wheel,) = example.glob("bazel-bin/my_vllm_wheel_sm120/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            module = archive.extract("vllm/envs.py", tmp_path)
    finally:
        checkout.run("tools/bazel", "clean", "--expunge", cwd=example)
    monkeypatch.delenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", raising=False)
    settings = runpy.run_path(module)["environment_variables"]
    assert settings["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"]() == 75
