"""The two steps from upstream's wheel to ours. Each audits the wheel that it writes."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from enginekiln.lanes.target import Target
from enginekiln.steps.assembly import patch_wheel, prune_wheel
from enginekiln.steps.audit import audit
from enginekiln.steps.overlay import Overlay
from enginekiln.wheels.archive import Archive
from enginekiln.wheels.wheel import Wheel


def prune(
    *,
    wheel: Path,
    target: Target,
    requirements: Sequence[str] = (),
    cubins: Sequence[Path] = (),
    keep_code: bool = False,
    out: Path,
) -> None:
    """Write the unpatched wheel for the target's GPUs. This is the slow step, and reads no patch.

    See `prune_wheel` for the options. The audit expects pruned libraries, so `keep_code` skips it.
    """
    compiled = {path.name: path.read_bytes() for path in cubins}
    with Wheel(wheel) as upstream:
        path = prune_wheel(upstream, target.archs, out, requirements, keep_code, compiled)
        if not keep_code:
            audit(path, upstream, target)


def assemble(
    *,
    pruned: Path,
    overlay: Path,
    compiled: Sequence[Path] = (),
    label: str,
    target: Target,
    keep_code: bool = False,
    out: Path,
) -> None:
    """Lay patched and compiled files over a pruned wheel, and end its version with `label`."""
    with Wheel(pruned) as parent, ExitStack() as stack:
        # Of an extension's join and its whole compile, the one that was not needed is empty.
        paths = [path for path in (overlay, *compiled) if path.stat().st_size]
        archives = (stack.enter_context(Archive(path)) for path in paths)
        patched, *libraries = map(Overlay.read, archives)
        path = patch_wheel(parent, patched, libraries, out, label)
        if not keep_code:
            audit(path, parent, target)
