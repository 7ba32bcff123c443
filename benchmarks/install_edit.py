"""Times a one-line edit into an environment, against a new wheel, and against `bundle` and pip.

Then it adds, deletes and renames files and changes a kernel, and compares the environment with a
fresh one, file by file. It works on a copy of the `vllm` lane, and needs 25 GB in TMPDIR.
"""

import argparse
import filecmp
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from patch_edit import edit_patch, median_seconds

from enginekiln.base.folders import project_folder

_EDITS, _BASELINES = 9, 3
_GIT = ("git", "-c", "user.name=model", "-c", "user.email=")


def _run(*command: str | Path, cwd: Path) -> None:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def _differences(one: Path, other: Path) -> tuple[int, list[Path]]:
    """Count the entries of two folders, and list those that differ in kind, mode or contents."""

    def is_same(a: Path, b: Path) -> bool:
        if not (os.path.lexists(a) and os.path.lexists(b)) or a.lstat()[0] != b.lstat()[0]:
            return False
        return a.is_dir() or filecmp.cmp(a, b, shallow=False)

    names = {path.relative_to(root) for root in (one, other) for path in root.rglob("*")}
    return len(names), sorted(name for name in names if not is_same(one / name, other / name))


def _measure(root: Path, arch: str, kernel_patch: Path) -> None:
    for name in ("third_party/lanes", "patches/vllm"):
        shutil.copytree(project_folder() / name, root / name, copy_function=shutil.copyfile)
    kiln = partial(_run, sys.executable, "-m", "enginekiln", cwd=root)
    install = partial(kiln, "install", "vllm", "--arch", arch, "--into", "env")
    tree, python = root / "worktrees/vllm", root / "env/bin/python"

    def after(edit: Callable[[], object], work: Callable[[], None], runs: int) -> float:
        def once() -> None:
            edit()
            work()

        return median_seconds(once, runs)

    def edit_tree() -> None:
        with (tree / "vllm/logger.py").open("a") as file:
            file.write(f"EDITED = {time.time()}\n")

    def bundle_and_pip() -> None:
        kiln("bundle", "vllm", "--arch", arch, "-o", "bundle")
        pip = sys.executable, "-m", "pip", "--python", python
        _run(*pip, "install", "-r", "bundle/requirements.txt", cwd=root)

    print(f"first install           {median_seconds(install, 1):6.2f} s", flush=True)
    in_patch = partial(edit_patch, root)
    wheel = after(in_patch, partial(kiln, "build", "vllm", "--arch", arch), _EDITS)
    print(f"a new wheel             {wheel:6.2f} s")
    ours = {"a patch": after(in_patch, install, _EDITS)}
    kiln("edit", "vllm")
    ours["a work tree"] = after(edit_tree, install, _EDITS)
    git = partial(_run, *_GIT, cwd=tree)
    git("apply", kernel_patch)
    git("mv", "vllm/scripts.py", "vllm/old_scripts.py")
    git("rm", min(tree.glob("vllm/model_executor/layers/fused_moe/configs/*.json")))
    git("commit", "-am", "Change a kernel, rename a file and delete one")
    (tree / "vllm/added.py").write_text("ADDED = True\n")
    print(f"a kernel and files      {median_seconds(install, 1):6.2f} s", flush=True)
    # Bytecode and launchers hold the environment's path, so the fresh one gets the same.
    (root / "env").rename(root / "updated")
    install()
    count, differing = _differences(root / "updated/lib", root / "env/lib")
    print(f"{len(differing)} of {count} files differ from a fresh install", *differing[:20])
    kiln("doctor", "--python", "env", "--arch", arch)
    _run(sys.executable, "-m", "uv", "pip", "check", "--python", python, cwd=root)
    for folder in (root / "updated", tree):
        shutil.rmtree(folder)
    bundle_and_pip()
    baseline = after(in_patch, bundle_and_pip, _BASELINES)
    print(f"bundle and pip          {baseline:6.2f} s")
    for where, seconds in ours.items():
        ratios = f"{seconds / wheel:.2f} of a wheel's time, {baseline / seconds:.1f} times sooner"
        print(f"an edit in {where:12} {seconds:6.2f} s  ({ratios} than by pip)")
    sys.exit(bool(differing))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel_patch", type=Path, help="a patch to one of vLLM's CUDA sources")
    parser.add_argument("--arch", default="sm120")
    arguments = parser.parse_args()
    os.environ.pop("BUILD_WORKING_DIRECTORY", None)  # The command line would go back there.
    with tempfile.TemporaryDirectory() as name:
        # An installed command has its bytecode.
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{name}/bytecode"}
        _measure(Path(name), arguments.arch, arguments.kernel_patch.absolute())


if __name__ == "__main__":
    main()
