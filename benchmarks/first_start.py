"""Times launch to first token: a warmed recipe's first start, against upstream's first and second.

Ours has a new home folder, a new install path and no CUDA toolkit. Upstream's wheels have the same
runtime, with bytecode, and this machine's toolkit, but no `flashinfer-jit-cache`. Upstream's first
starts run at once, except for that of the FP8 model. Every other start runs alone.
"""

import argparse
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine_server import first_token, user_variables, without_toolkit
from warmed_recipes import KINDS, Workspace

from enginekiln.lanes.recipe import find_lane
from enginekiln.lanes.releases import named_files
from enginekiln.serving.environment import Environment, pinned_tools
from enginekiln.serving.installing import Contents, Wanted, install

_EDIT = "--- /dev/null\n+++ b/vllm/edited.py\n@@ -0,0 +1 @@\n+EDITED = True\n"


def install_upstream(environment: Environment) -> None:
    """Install the lane's wheels as upstream published them."""
    lane = find_lane("vllm")
    wheels = [Wanted(pin, pin.sha256, False) for pin in (lane.release.wheel, *lane.runtime)]
    contents = Contents(lane.python, wheels, lambda some: named_files([w.pin for w in some]))
    install(contents, environment)


def _measure(arguments: argparse.Namespace, scratch: Path) -> None:
    workspace = Workspace(scratch / "workspace").create(arguments.model.absolute().parent)
    ours, upstream = (
        Environment(scratch / name, pinned_tools(), is_shared=True) for name in ("ours", "upstream")
    )

    def start(name: str, side: str, label: str) -> float:
        home = scratch / "homes" / f"{name}-{side}"
        environment, prefix, variables = ours, without_toolkit(arguments.bwrap.absolute()), {}
        if side == "upstream":
            environment, prefix = upstream, []
            variables = {"PATH": f"{arguments.toolkit / 'bin'}:{user_variables(home)['PATH']}"}
        with workspace.serving(name, environment, home, prefix, variables) as server:
            seconds = first_token(server)
        if arguments.logs:
            (arguments.logs / f"{name}-{side}-{label}.log").write_text(server.log)
        return seconds

    workspace.warm(KINDS)
    install_upstream(upstream)
    first = {"fp8": start("fp8", "upstream", "first")}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: start(name, "upstream", "first"), set(KINDS) - first.keys()))
    for name in KINDS:
        workspace.install(name, ours)
        mine, second = start(name, "ours", "first"), start(name, "upstream", "second")
        print(f"{name:8} {mine:5.1f} s, {mine / second:.2f} of upstream's second start", flush=True)
        if name in first:
            print(f"{'':8} {mine / first[name]:.3f} of upstream's first, {first[name]:.0f} s")
    (workspace.root / "patches/vllm/edit.patch").write_text(_EDIT)
    with (workspace.root / "patches/vllm/series").open("a") as series:
        series.write("edit.patch\n")
    workspace.install("fp8", ours)
    edited = start("fp8", "edited", "first")
    print(f"fp8 after an edit: {edited:.1f} s, {edited / first['fp8']:.2f} of upstream's first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bwrap", type=Path)
    parser.add_argument("model", type=Path, help="the config.json of a model with a tokenizer")
    parser.add_argument("--toolkit", type=Path, default=Path("/usr/local/cuda"))
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep each start's timed log")
    arguments = parser.parse_args()
    if not shutil.which("nvcc", path=arguments.toolkit / "bin"):
        sys.exit(
            f"error: upstream needs a toolkit, and {arguments.toolkit} is none. Give --toolkit."
        )
    with tempfile.TemporaryDirectory() as scratch:
        _measure(arguments, Path(scratch))


if __name__ == "__main__":
    main()
