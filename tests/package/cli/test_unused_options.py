"""An option that can have no effect on a SPEC is refused."""

from support import toy

from enginekiln.cli import main

BUILD = "--arch sm120 -o out"
WHEEL = "vllm-9.0-cp313-cp313-manylinux_2_28_x86_64.whl"
PLUGIN = WHEEL.replace("vllm", "plugin")
REFUSALS = {
    f"build toy --python 3.13 {BUILD}": "locked for Python 3.12, not 3.13",
    f"bundle toy --index other {BUILD}": "--index would have no effect",
    f"build toy/part --compile-ptx {BUILD}": "Leave --compile-ptx out",
    f"build toy/part --compile-extensions {BUILD}": "Leave --compile-extensions out",
    f"build {WHEEL} --compile-extensions {BUILD}": "has no sdist",
    f"build {WHEEL} --python 3.12 {BUILD}": "is for Python 3.13",
    f"build {WHEEL} --index other {BUILD}": "Leave --index out",
    f"pin toy {WHEEL} --python 3.12": "is for Python 3.13",
    f"pin toy toy --with {PLUGIN}": "is for Python 3.13",
    f"upgrade toy {WHEEL}": "does not install on CPython 3.12",
    "upgrade toy 9.0 --index other": "locked already",
    "check toy --cpu aarch64": "no lock for aarch64",
    "init new toy --python 3.11": "not 3.11",
    "diff toy vllm==9.0 --binaries vllm==9.0": "--binaries has no effect",
    f"diff toy {WHEEL} --index other": "--index has no effect",
    "diff env:a env:b --python 3.12": "--python has no effect",
}


def test_each_is_refused_with_its_cause(project, importer, capsys):
    toy.publish(project.index, requires=["part"])
    toy.write_wheel(project.index, {"part.py": ""}, "part", "1.0")
    toy.publish(project.root).rename(project.root / WHEEL)
    toy.write_wheel(project.root, {}, "plugin").rename(project.root / PLUGIN)
    assert main(["pin", "toy", "vllm==9.0"]) == 0
    for command, cause in REFUSALS.items():
        assert main(command.split()), command
        assert cause in capsys.readouterr().err, command
