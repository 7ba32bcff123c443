"""The toy engine's benchmark. It times nothing, and reports the speed that the server claims."""

import argparse
import json
import os
import random
import urllib.request
from pathlib import Path


def machine_factor():
    """With TOY_DRIFT, the machine is quick for nine rounds, and then a third slower for nine."""
    if "TOY_DRIFT" not in os.environ:
        return 1
    with (Path.home() / "rounds").open("a") as rounds:
        number = rounds.tell()
        rounds.write(".")
    return (1.33 if number // 9 % 2 else 1) * random.Random(number).uniform(0.95, 1.05)


def main(words):
    parser = argparse.ArgumentParser()
    parser.add_argument("--base-url")
    parser.add_argument("--num-prompts", type=int)
    parser.add_argument("--seed")
    parser.add_argument("--result-filename", "--output-file", dest="result")
    arguments, _ = parser.parse_known_args(words)
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    with urllib.request.urlopen(urllib.request.Request(arguments.base_url, None, headers)) as reply:
        ms = json.load(reply)["ms"] * random.Random(arguments.seed).uniform(0.995, 1.005)
    ms *= machine_factor()
    result = {"median_ttft_ms": 30, "median_tpot_ms": ms, "output_throughput": 4000 / ms}
    with open(arguments.result, "w") as file:
        json.dump({"completed": arguments.num_prompts, **result}, file)
