"""Compares the extensions that we compile with upstream's, on this machine's GPU."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

_LIBRARY = re.compile(r"vllm/(_C|_moe_C)\w*\..*so")
_ROUNDS = 2

Results = dict[str, dict[str, Any]]


def extract_libraries(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(
            folder, [name for name in archive.namelist() if _LIBRARY.fullmatch(name)]
        )


def run_samples(wheel: Path) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        extract_libraries(wheel, Path(folder))
        script = Path(__file__).with_name("extension_ops.py")
        output = subprocess.check_output([sys.executable, script, folder])
    results: Results = json.loads(output.splitlines()[-1])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", type=Path, help="vLLM's wheel")
    parser.add_argument("compiled", type=Path, help="ours, of the same release")
    arguments = parser.parse_args()
    rounds = [
        (run_samples(arguments.upstream), run_samples(arguments.compiled)) for _ in range(_ROUNDS)
    ]
    print(f"{'op':44}{'upstream µs':>12}{'ours µs':>10}{'speed':>7}  result")
    for name in rounds[0][0]:
        theirs, ours = (side[name] for side in rounds[0])
        if error := theirs.get("error") or ours.get("error"):
            print(f"{name:44}{'upstream' if 'error' in theirs else 'ours'} failed: {error}")
            continue
        best = [min(pair[side][name]["microseconds"] for pair in rounds) for side in (0, 1)]
        result = "same bits" if theirs["digest"] == ours["digest"] else "differs"
        print(f"{name:44}{best[0]:12.2f}{best[1]:10.2f}{best[0] / best[1]:7.2f}  {result}")


if __name__ == "__main__":
    main()
