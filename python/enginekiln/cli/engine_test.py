"""The program of Bazel's `engine_test`: what `enginekiln test` does, on bundles that are built."""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from enginekiln.base.errors import exit_code_of
from enginekiln.cli import comparison_options, options, output
from enginekiln.serving.comparison.from_bundles import compare_bundles


def _run(words: list[str]) -> int:
    parser = ArgumentParser(prog="engine_test")
    parser.add_argument("folder", type=Path, help="what the graph's step `comparison` writes")
    options.add_arch(parser, "the GPU that the bundles are for")
    parser.add_argument("--model-file", type=Path, help="any file in the model's folder")
    comparison_options.add(parser)
    output.add_output_options(parser)
    end = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:end], Namespace(json=False))
    output.set_level(arguments)
    plan = comparison_options.chosen_plan(arguments)
    options.require_gpu(arguments)
    model = [str(arguments.model_file.absolute().parent)] if arguments.model_file else []
    with (
        tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR")) as scratch,
        # The engines put sockets in TMPDIR, and Bazel's has too long a path for one.
        tempfile.TemporaryDirectory(dir="/tmp") as short,
    ):
        os.environ |= {"ENGINEKILN_CACHE": f"{scratch}/cache", "TMPDIR": short}
        folder, given = arguments.folder.absolute(), [*model, *words[end + 1 :]]
        report = compare_bundles(folder, given, plan, Path(scratch))
    return comparison_options.show(arguments, report)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: _run(sys.argv[1:])))
