"""`serve` and `test` on a toy engine for ROCm, where the kernel's files show AMD GPUs."""

import json

from support import rocm, served, toy


def test_a_rocm_lane_is_served_and_compared(machine, project):
    published = toy.members(project.upstream)
    files = {name: data for name, data in published.items() if name.startswith("vllm/")}
    script = published["vllm-9.0.dist-info/entry_points.txt"]
    files[f"vllm-{rocm.VERSION}.dist-info/entry_points.txt"] = script
    rocm.publish(project.index, files=files | rocm.VLLM)
    loud = served.kernel_diff("return text", "return text.upper()")
    toy.Lane(project, version=rocm.VERSION, loud=loud)
    machine.command = rocm.on_machine(project.root, ["gfx1201"], rocm.MAIN, nvidia=[120])
    with machine.start(
        "serve", "toy", "--", "model", "--port", port := served.free_port()
    ) as serve:
        serve.until_said("Serving at")
        assert "this machine's gfx1201" in serve.log
        reply = served.fetch(port, "/v1/completions", prompt="Hi", max_tokens=8)
        assert reply["choices"][0]["text"].isupper()
    (project.patches / "loud.patch").unlink()
    project.write_series(scaled=served.kernel_diff("SCALE = 1.0", "SCALE = 1.05"))
    report = json.loads(machine.run("test", "toy", "--json", "--", "model", expect=1).stdout)
    assert not all(check["ok"] for check in report["answers"].values())
