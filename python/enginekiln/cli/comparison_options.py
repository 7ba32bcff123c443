"""The options that `enginekiln test` and Bazel's `engine_test` share, and their result."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from enginekiln.cli import output
from enginekiln.engines.api import Load
from enginekiln.serving.comparison.prompts import DEFAULT_PROMPTS, read_prompts
from enginekiln.serving.comparison.report import LEAST_LOGPROB_LIMIT, NOISE_FACTOR, Limits, Report
from enginekiln.serving.comparison.runs import Plan


def _at_least(least: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise ArgumentTypeError(f"{text} is not a number from {least} on")
        return value

    return number


def add(parser: ArgumentParser) -> None:
    """Add the options for what to ask, what to measure, and how much difference to allow."""

    def count(flag: str, least: int, default: int, text: str) -> None:
        text += f" (default: {default})"
        parser.add_argument(flag, type=_at_least(least), default=default, metavar="N", help=text)

    def percent(flag: str, default: float, text: str) -> None:
        kind, text = _at_least(0, float), f"{text} (default: {default})"
        parser.add_argument(flag, type=kind, default=default, metavar="PERCENT", help=text)

    text = "your prompts, one on each line; in a .jsonl file, as JSON with the key `prompt`"
    parser.add_argument("--prompts", type=Path, metavar="FILE", help=text)
    count("--reply-length", 1, 32, "the most tokens in each greedy reply")
    text = (
        "the largest mean difference of log-probabilities "
        f"(default: {NOISE_FACTOR} times the noise, and at least {LEAST_LOGPROB_LIMIT})"
    )
    parser.add_argument("--max-difference", type=_at_least(0, float), metavar="NATS", help=text)
    text = "how many greedy replies may differ (default: any that part at a near tie)"
    parser.add_argument("--max-changed-replies", type=_at_least(0), metavar="N", help=text)
    count("--rounds", 0, 5, "the rounds of the engine's benchmark; with 0, speed is not compared")
    count("--concurrency", 1, 4, "the benchmark's requests at a time")
    count("--input-length", 2, 256, "the tokens in each of its prompts")
    count("--output-length", 2, 128, "the tokens in each of its replies")
    percent("--max-slowdown", Limits().slowdown, "the limit for later tokens and for throughput")
    percent("--max-first-token-slowdown", Limits().first_token_slowdown, "that for the first token")
    count("--test-files", 0, 3, "how many of upstream's test files to run, at most")
    count("--test-seconds", 1, 300, "the time for each of those files")


def chosen_plan(arguments: Namespace) -> Plan:
    return Plan(
        read_prompts(arguments.prompts) if arguments.prompts else DEFAULT_PROMPTS,
        arguments.reply_length,
        Load(arguments.concurrency, arguments.input_length, arguments.output_length),
        arguments.rounds,
        arguments.test_files,
        arguments.test_seconds,
        Limits(
            arguments.max_difference,
            arguments.max_changed_replies,
            arguments.max_slowdown,
            arguments.max_first_token_slowdown,
        ),
    )


def show(arguments: Namespace, report: Report) -> int:
    """Print the report, and return the exit code."""
    output.report(arguments, report.fields(), report)
    return int(not report.passes)
