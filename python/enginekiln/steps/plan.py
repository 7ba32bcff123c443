"""What a series does to a base. Every command and rule takes its verdict from here."""

# A patch edit imports this without bytecode, so what only some series need is imported late.
# ruff: noqa: PLC0415

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.engines import guard
from enginekiln.engines.engine import SITE, Role, is_cmake_source
from enginekiln.engines.source import SourceTree
from enginekiln.lanes.target import Target
from enginekiln.patches.mismatch import Mismatch
from enginekiln.patches.patching import Files, PatchConflictError, PatchedTree
from enginekiln.patches.series import Patch
from enginekiln.wheels.manifest import Rebuilt, Requirements

if TYPE_CHECKING:
    from enginekiln.steps.native.choice import Choice

_REFUSALS = {
    Role.NATIVE: "goes into {binary}, which enginekiln cannot compile. Upstream's would be older "
    "than the patch, so remove that file's hunks",
    Role.REQUIREMENTS: "only the sdist has, and this base has none. Name the release, as in "
    "{package}==VERSION, or remove that file's hunks",
    Role.PACKAGING: "only steers upstream's packaging, which is not run again, so the change "
    "would be lost. Remove that file's hunks",
    Role.UNKNOWN: "is not part of the package. Start paths at the repository's root, as in "
    "a/{package}/__init__.py; `enginekiln import` does so for a diff",
}


class Step(NamedTuple):
    """What becomes of one patch."""

    patch: Patch
    status: str = "applies"  # Or "merged", "upstreamed" or "conflict", none of which builds.
    refusal: str = ""
    mismatches: tuple[Mismatch, ...] = ()
    left_out: Mapping[str, str] = {}  # Why, for each file.
    ways: Mapping[str, list[Rebuilt]] = {}  # For each native file, what it makes stale.

    @property
    def compiled(self) -> tuple[str, ...]:
        return tuple(sorted({way.extension for ways in self.ways.values() for way in ways}))

    def refused(self, cause: object) -> "Step":
        mismatch = Mismatch(self.patch.diff.paths[0], str(cause))
        return Step(self.patch, "conflict", str(cause), (mismatch,))


class Plan(NamedTuple):
    target: Target
    tree: PatchedTree  # With the patches that fit.
    steps: list[Step]
    requirements: Requirements
    native: "Choice | None"  # None unless the series reaches compiled code, or it was asked for.

    @property
    def files(self) -> Files:
        """What changes in the wheel, by its names there."""
        source = self.tree.source
        return {
            path.removeprefix(SITE): file
            for path, file in sorted(self.tree.changes.items())
            if _ships(source, path) and file != source.get(path)
        }

    @property
    def stale(self) -> list[str]:
        """The extensions to compile."""
        return sorted(self.native.rebuilt) if self.native else []

    @property
    def refusal(self) -> str:
        return next((step.refusal for step in self.steps if step.refusal), "")

    def accepted(self) -> "Plan":
        """Stop at a refusal, and otherwise name what is left out."""
        if self.refusal:
            raise InputError(self.refusal)
        for step in self.steps:
            for path, reason in step.left_out.items():
                note(f"{step.patch.source}: {path} is left out: {reason}")
        return self


def pinned_cmake() -> Path:
    from enginekiln.fetch.toolchains import installed

    return installed("cmake")


def make_plan(
    base: SourceTree,
    patches: list[Patch],
    target: Target,
    cmake: Callable[[], Path] = pinned_cmake,
    *,
    survey: bool = False,
) -> Plan:
    """Later patches see those that fit. With `survey`, the extensions are listed in any case."""
    tree = PatchedTree(base)
    compiles = bool(base.engine.compiles and target.toolchain and base.get("CMakeLists.txt"))
    steps = [_apply(tree, patch, compiles) for patch in patches]
    requirements, listing = _requirements(tree, steps)
    native = _native(tree, steps, cmake, target.cpu, survey) if compiles else None
    return Plan(
        target, tree, [_settle(tree, s, listing, native) for s in steps], requirements, native
    )


def _paths(tree: PatchedTree, patch: Patch) -> list[str]:
    return list(map(tree.source.engine.tree_path, patch.diff.paths))


def _ships(base: SourceTree, path: str) -> bool:
    if base.engine.role(path) is not Role.SHIPPED:
        return False
    return path.removeprefix(SITE) in base.wheel or base.get(path) is None


def _objections(tree: PatchedTree, patch: Patch, compiles: bool) -> Iterator[str]:
    engine = tree.source.engine
    for path in _paths(tree, patch):
        role = engine.role(path)
        is_read = role is Role.REQUIREMENTS and tree.source.sdist
        if role in _REFUSALS and not is_read and not (compiles and is_cmake_source(path)):
            binary = f"{engine.name}'s " + ("Rust programs" if "rust" in path else "binaries")
            cause = _REFUSALS[role].format(package=engine.package, binary=binary)
            yield f"{patch.source} changes {path}, which {cause}."


def _apply(tree: PatchedTree, patch: Patch, compiles: bool) -> Step:
    step, objection = Step(patch), next(_objections(tree, patch, compiles), "")
    try:
        try:
            files = tree.result_of(patch)
        except PatchConflictError as error:
            from enginekiln.patches.merging import merge

            status, files, mismatches = merge(tree, patch)
            step = Step(patch, status, objection or str(error), mismatches)
        if objection and step.status != "upstreamed":
            return step.refused(objection)
        if files.get(init := guard.init_path(tree.source.engine), True) is None:
            return step.refused(f"{patch.source} deletes {init}, which the package needs. Keep it.")
        tree.commit(patch, files)
    except InputError as error:
        return step.refused(error)
    return step


def _touching(tree: PatchedTree, steps: list[Step], wanted: Callable[[str], bool]) -> list[int]:
    fitting = (at for at, step in enumerate(steps) if step.status in ("applies", "merged"))
    return [at for at in fitting if any(map(wanted, _paths(tree, steps[at].patch)))]


def _requirements(tree: PatchedTree, steps: list[Step]) -> tuple[Requirements, set[str]]:
    """The changes, and the files that list requirements. A fault refuses its step."""
    role, listing = tree.source.engine.role, set[str]()
    if touching := _touching(tree, steps, lambda path: role(path) is Role.REQUIREMENTS):
        from enginekiln.patches import requirements

        try:
            requirements.listed(tree, listing)
            return requirements.changes(tree), listing
        except InputError as error:
            step = steps[touching[-1]]
            steps[touching[-1]] = step.refused(f"with {step.patch.source}, {error}")
    return {}, listing


def _native(
    tree: PatchedTree, steps: list[Step], cmake: Callable[[], Path], cpu: str, survey: bool
) -> "Choice | None":
    """For the series as a whole: one patch may add a source that the next one lists."""
    touched = [path for path in tree.changes if is_cmake_source(path) and not path.endswith(".md")]
    if not touched and not survey:
        return None
    from enginekiln.steps.native import choice
    from enginekiln.steps.native.cmake import Tools

    if not survey and not choice.reaches_cuda(touched, tree):
        return None
    tools = Tools(cmake(), cpu)
    try:
        return choice.choose(touched, tree, tools)
    except InputError as error:
        if not touched:
            raise
        last = _touching(tree, steps, is_cmake_source)[-1]
        steps[last] = steps[last].refused(f"with {steps[last].patch.source}, {error}")
        return None


def _settle(tree: PatchedTree, step: Step, listing: set[str], native: "Choice | None") -> Step:
    """Say where each of a patch's files ends up."""
    if step.status not in ("applies", "merged"):
        return step
    paths, role = _paths(tree, step.patch), tree.source.engine.role
    users, refusals = (native.users, native.refusals) if native else ({}, {})
    if refused := [refusals[path] for path in paths if path in refusals]:
        return step.refused(f"{step.patch.source} {refused[0]}")
    left_out = {
        path: "it is for another device than CUDA"
        if role(path) is Role.OTHER_DEVICE
        else "no wheel holds it"
        for path in paths
        if not (_ships(tree.source, path) or path in users or path in listing)
    }
    if left_out.keys() == set(paths):
        return step.refused(
            f"{step.patch.source} changes only {step.patch.diff.paths[0]} and other files that no "
            "wheel holds. Remove it from the series."
        )
    ways = {path: users[path] for path in paths if users.get(path)}
    idle = (path for path in paths if path in users and path not in ways)
    left_out |= dict.fromkeys(idle, "it changes no source, and no command that compiles one")
    return step._replace(left_out=left_out, ways=ways)
