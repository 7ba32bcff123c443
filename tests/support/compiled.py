"""The wheel whose extensions were all compiled."""

from support.runfiles import runfile


def compiled_wheel():
    wheel = runfile("VLLM_WHEEL")
    assert ".compiled-" in wheel.name, "this test needs the flag --compile_extensions"
    return wheel
