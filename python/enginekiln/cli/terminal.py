"""Shows progress as bars when standard error is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from enginekiln.base.reporting import Display


class Bars(Display):
    def say(self, line: str) -> None:
        tqdm.write(line, sys.stderr)

    @contextmanager
    def progress(self, label: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
        is_size = unit == "bytes"
        shown = "B" if is_size else f" {unit}"
        with tqdm(desc=label[:40], total=total, unit=shown, unit_scale=is_size, leave=False) as bar:
            yield bar.update
