"""The step that compiles a source as it was before the patches, and records what it defined.

Upstream's library does not say which source each function came from, or what was inlined into it.
This does. Its result is cached, so an edit of a patch does not repeat it.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.steps.compiler import unpacked_job
from enginekiln.steps.native.joining.objects import ObjectFile
from enginekiln.steps.native.trial_compile import try_compile


class StockSource(NamedTuple):
    """What one or more unpatched sources define."""

    obstacle: str = ""  # Why they cannot be replaced in upstream's library, if so.
    strong: Sequence[str] = ()  # The symbols that no other source defines.
    emitted: Sequence[str] = ()  # Those, and the inline ones that optimization leaves.
    inline: dict[str, str] = {}  # noqa: RUF012 - see `ObjectFile.source_dependencies`
    # A strong constant, if there is one. A compiler copies its value into code without a trace.
    constant: str = ""


def describe(*, job: Path, headers: Sequence[Path], cuda: Path, gcc: Path, out: Path) -> None:
    """Write `NAME.json` for the job `NAME.zip`, which has an optimized and a plain command."""
    with unpacked_job(job, headers, cuda, gcc) as (directory, work):
        objects = []
        for source, flags in work.commands:
            if not try_compile(directory, source, flags, "stock.o"):
                # A patch may be just what makes it compile.
                described = StockSource(f"{work.name} does not compile without the patches")
                break
            objects.append(ObjectFile((directory.folder / "stock.o").read_bytes()))
        else:
            described = _described(work.name, *objects)
    (out / f"{job.stem}.json").write_text(json.dumps(described._asdict()))


def _described(source: str, optimized: ObjectFile, plain: ObjectFile) -> StockSource:
    strong = {name: own for name, own in optimized.defined.items() if own.is_strong}
    constants = (name for name, own in strong.items() if not (own.is_function or own.is_mutable))
    obstacle = optimized.obstacle()
    return StockSource(
        obstacle and f"{source} {obstacle}",
        list(strong),
        list(optimized.defined),
        plain.source_dependencies(),
        next(constants, ""),
    )


def read_all(paths: Sequence[Path]) -> StockSource:
    """Combine what `describe` wrote for several sources."""
    sources = [StockSource(**json.loads(path.read_bytes())) for path in paths]
    inline = dict[str, str]()
    for source in sources:
        inline |= {name: cause or inline.get(name, "") for name, cause in source.inline.items()}
    return StockSource(
        next(filter(None, (source.obstacle for source in sources)), ""),
        [name for source in sources for name in source.strong],
        [name for source in sources for name in source.emitted],
        inline,
        next(filter(None, (source.constant for source in sources)), ""),
    )
