"""Times launch to first token: a bundle with no CUDA toolkit, against upstream's wheels with one.

Both have the same runtime, and both are installed with bytecode. A cold start has no caches, and
a warm one has those of the cold one. With --logs, it keeps each start's log, timed line by line.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from engine_server import Environment, serving, user_variables, uv, without_toolkit


def _cold_and_warm(
    name: str, environment: Environment, arguments: argparse.Namespace, home: Path
) -> list[float]:
    variables, before = user_variables(home), without_toolkit(arguments.bwrap.absolute())
    if name == "upstream":
        path = [environment.folder / "bin", arguments.toolkit / "bin", variables["PATH"]]
        variables["PATH"], before = ":".join(map(str, path)), []
    times = []
    for state in ("cold", "warm"):
        with serving(environment, arguments.model.absolute().parent, variables, before) as server:
            times.append(server.first_token())
        print(f"{name:9}{state} {times[-1]:6.1f} s", flush=True)
        if arguments.logs:
            (arguments.logs / f"{name}-{state}.log").write_text(server.log)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bwrap", type=Path)
    parser.add_argument("model", type=Path, help="its config.json")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("upstream", type=Path, nargs="+", help="the wheels that ours replace")
    parser.add_argument("--toolkit", type=Path, default=Path("/usr/local/cuda"))
    parser.add_argument("--logs", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    if not shutil.which("nvcc", path=arguments.toolkit / "bin"):
        sys.exit(
            f"error: upstream needs a toolkit, and {arguments.toolkit} is none. Give --toolkit."
        )
    with tempfile.TemporaryDirectory() as scratch:
        environment = Environment.install(arguments.bundle.absolute(), Path(scratch, "env"))
        ours = _cold_and_warm("ours", environment, arguments, Path(scratch, "a"))
        uv("pip", "uninstall", "--python", environment.folder, "vllm-prebuilt")
        options = ("--no-deps", "--no-index", "--compile-bytecode", "--python", environment.folder)
        uv("pip", "install", *options, *arguments.upstream)
        theirs = _cold_and_warm("upstream", environment, arguments, Path(scratch, "b"))
    for state, mine, other in zip(("cold", "warm"), ours, theirs, strict=True):
        print(f"{state}: {mine / other:.2f} of upstream's time")


if __name__ == "__main__":
    main()
