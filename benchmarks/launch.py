"""Times launch to first token: a bundle with no CUDA toolkit, against upstream's wheels with one.

Both have the same runtime, and both are installed with bytecode. A cold start has no caches, and
a warm one has those of the cold one. With --logs, it keeps each start's log, timed line by line.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from engine_server import first_token, user_variables, without_toolkit

from enginekiln.serving.environment import Environment, uv
from enginekiln.serving.installing import install_bundle
from enginekiln.serving.launch import launched


def _cold_and_warm(
    name: str, environment: Environment, arguments: argparse.Namespace, home: Path
) -> list[float]:
    variables, prefix = user_variables(home), without_toolkit(arguments.bwrap.absolute())
    if name == "upstream":
        path = [environment.folder / "bin", arguments.toolkit / "bin", variables["PATH"]]
        variables["PATH"], prefix = ":".join(map(str, path)), []
    times, words = [], [str(arguments.model.absolute().parent), "--served-model-name", "model"]
    for state in ("cold", "warm"):
        with launched(environment, words, variables, prefix) as server:
            times.append(first_token(server))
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
        environment = install_bundle(arguments.bundle.absolute(), Path(scratch, "env"))
        ours = _cold_and_warm("ours", environment, arguments, Path(scratch, "a"))
        uv("pip", "uninstall", "--python", environment.folder, "vllm-prebuilt")
        options = ("--no-deps", "--no-index", "--compile-bytecode", "--python", environment.folder)
        uv("pip", "install", *options, *arguments.upstream)
        theirs = _cold_and_warm("upstream", environment, arguments, Path(scratch, "b"))
    for state, mine, other in zip(("cold", "warm"), ours, theirs, strict=True):
        print(f"{state}: {mine / other:.2f} of upstream's time")


if __name__ == "__main__":
    main()
