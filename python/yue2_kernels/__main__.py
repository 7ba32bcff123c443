"""YuE2's own command line, with the options --mode and --saved added.

python -m yue2_kernels generate --style "slow piano ballad" --lyrics-file song.txt --mode int8
"""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from yue2_kernels import MODES, accelerate, quick_start, save_quantized
from yue2_kernels.interfaces import Pipeline


def main(argv: Sequence[str] | None = None) -> int | str:
    """Run a command of YuE2 on an accelerated pipeline. Return the exit code, or the error."""
    if not importlib.util.find_spec("yue2"):
        return "error: this command needs public YuE2; install the package yue2-infer"
    from yue2 import cli  # noqa: PLC0415 - checked above

    parser, stock_pipeline = cli.parser(), cli.get_pipe
    commands = next(action.choices for action in parser._actions if action.dest == "command")
    for name in ("generate", "batch"):
        add = commands[name].add_argument
        add("--mode", choices=MODES, help="the default is the most exact mode that fits the GPU")
        add("--saved", metavar="FILE", help="load the converted model, or write it if it is new")

    def pipeline(options: argparse.Namespace) -> Pipeline:
        with quick_start():
            pipe = stock_pipeline(options)
        exists = options.saved and Path(options.saved).expanduser().exists()
        accelerate(pipe, options.mode, saved=options.saved if exists else None)
        if options.saved and not exists:
            save_quantized(pipe, options.saved)
        return pipe

    cli.parser, cli.get_pipe = lambda: parser, pipeline
    try:
        return cli.main(argv)
    except (OSError, ValueError) as error:
        return f"error: {error}"


if __name__ == "__main__":
    sys.exit(main())
