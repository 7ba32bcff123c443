"""Times launch to first token: a warmed recipe's first start, against upstream's first and second.

Ours has a new home folder, a new install path and no CUDA toolkit. Upstream's wheels have the same
runtime, with bytecode, and this machine's toolkit, but no `flashinfer-jit-cache`. Each timed start
runs alone, once the recipes are warmed and upstream's caches are filled. With --cores, it has those
cores, and that work goes on meanwhile: run this under `taskset` with the other cores.
"""

import argparse
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine_server import first_token, user_variables, without_toolkit
from warmed_recipes import INSTALLING, KINDS, Workspace

from enginekiln.lanes.recipe import find_lane
from enginekiln.lanes.releases import named_files
from enginekiln.serving.environment import Environment, environments_folder, pinned_tools
from enginekiln.serving.installing import Contents, Wanted, install

_EDIT = "--- /dev/null\n+++ b/vllm/edited.py\n@@ -0,0 +1 @@\n+EDITED = True\n"


def install_upstream(environment: Environment) -> None:
    """Install the lane's wheels as upstream published them."""
    lane = find_lane("vllm")
    wheels = [Wanted(pin, pin.sha256, False) for pin in (lane.release.wheel, *lane.runtime)]
    contents = Contents(lane.python, wheels, lambda some: named_files([w.pin for w in some]))
    with INSTALLING:
        install(contents, environment)


def _measure(arguments: argparse.Namespace, scratch: Path) -> None:
    workspace = Workspace(arguments.workspace or scratch / "workspace")
    workspace.create(arguments.model.absolute().parent)
    upstream = Environment(scratch / "upstream", pinned_tools(), is_shared=True)
    pinned = ["taskset", "--cpu-list", arguments.cores] if arguments.cores else []

    def start(name: str, environment: Environment, label: str, is_timed: bool = True) -> float:
        home = scratch / "homes" / f"{name}-{environment.folder.name}"
        prefix, variables = without_toolkit(arguments.bwrap.absolute()), {}
        if environment == upstream:
            prefix = []
            variables = {"PATH": f"{arguments.toolkit / 'bin'}:{user_variables(home)['PATH']}"}
        prefix = [*pinned, *prefix] if is_timed else prefix
        with workspace.serving(name, environment, home, prefix, variables) as server:
            seconds = first_token(server)
        if arguments.logs:
            (arguments.logs / f"{name}-{label}.log").write_text(server.log)
        if is_timed:
            print(f"{name:8} {label:16} {seconds:6.1f} s", flush=True)
        return seconds

    def install_edited() -> Environment:
        workspace.warm("fp8")
        return workspace.with_patch(scratch / "edit", _EDIT).install("fp8", scratch / "edited")

    with ThreadPoolExecutor(2 * len(KINDS)) as pool:
        ours = {name: pool.submit(workspace.install, name, scratch / name) for name in KINDS}
        edited = pool.submit(install_edited)
        install_upstream(upstream)
        primed = {
            name: pool.submit(start, name, upstream, "upstream-first", is_timed=False)
            for name in KINDS[1:]
        }
        if not pinned:
            pool.shutdown()  # This waits for all of that.
        first = start("fp8", upstream, "upstream-first")
        for name in KINDS:
            if name in primed:
                primed[name].result()
            mine = start(name, ours[name].result(), "warmed")
            second = start(name, upstream, "upstream-second")
            print(f"{name:8} {mine / second:.2f} of upstream's second start", flush=True)
            if name == "fp8":
                print(f"{name:8} {mine / first:.3f} of upstream's first start", flush=True)
        after = start("fp8", edited.result(), "edited")
    print(f"{'fp8':8} {after / first:.2f} of upstream's first start, after an edit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bwrap", type=Path)
    parser.add_argument("model", type=Path, help="the config.json of a model with a tokenizer")
    parser.add_argument("--toolkit", type=Path, default=Path("/usr/local/cuda"))
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep each start's timed log")
    parser.add_argument("--cores", metavar="LIST", help="the timed starts' cores, such as 0-3")
    text = "keep the warmed recipes in this folder, or take them from there"
    parser.add_argument("--workspace", type=Path, metavar="DIR", help=text)
    arguments = parser.parse_args()
    if not shutil.which("nvcc", path=arguments.toolkit / "bin"):
        sys.exit(
            f"error: upstream needs a toolkit, and {arguments.toolkit} is none. Give --toolkit."
        )
    # There, the environments can be hard links to the cache's packages.
    environments_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=environments_folder()) as scratch:
        _measure(arguments, Path(scratch))


if __name__ == "__main__":
    main()
