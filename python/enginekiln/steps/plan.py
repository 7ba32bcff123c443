"""Works out what a patch series does to a release, and which of its patches must be refused.

`check`, `build`, `import` and Bazel all use this plan, so they accept the same patches.
"""

# Every patch edit pays for these imports, so what only some series need is imported late.
# ruff: noqa: PLC0415

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.engines import guard, holds_kernels
from enginekiln.engines.engine import SITE, Role, is_cmake_source
from enginekiln.engines.external import external_of
from enginekiln.engines.source import SourceTree
from enginekiln.gpu.arch import backend_named_in, with_usual
from enginekiln.lanes.target import Target
from enginekiln.patches.mismatch import Mismatch
from enginekiln.patches.patching import Files, PatchConflictError, PatchedTree
from enginekiln.patches.series import Patch
from enginekiln.wheels.manifest import Rebuilt, Requirements

if TYPE_CHECKING:
    from enginekiln.steps.native.changes import NativeChanges
    from enginekiln.steps.native.cmake_targets import AlsoRead

_REFUSALS = {
    Role.NATIVE: "goes into {binary}, which enginekiln cannot compile{because}. Upstream's would "
    "be older than the patch, so remove that file's hunks",
    Role.REQUIREMENTS: "only the sdist has, and this base has none. Name the release, as in "
    "{package}==VERSION, or remove that file's hunks",
    Role.PACKAGING: "only steers upstream's packaging, which is not run again, so the change "
    "would be lost. Remove that file's hunks",
    Role.UNKNOWN: "is not part of the package. Start paths at the repository's root, as in "
    "a/{package}/__init__.py; `enginekiln import` does so for a diff",
}
# The native sources that go into no GPU library.
_NOT_FOR_GPUS = re.compile(
    r"(sgl-kernel/)?(csrc/(cpu|metal|musa)/|cmake/cpu_)|(build_)?rust|proto/|sgl-model-"
)
_NO_SOURCES = (
    "and the lane does not pin those sources yet. Run `enginekiln pin LANE LANE`, which adds what "
    "its patches need."
)


class Outcome(NamedTuple):
    """What becomes of one patch of the series."""

    patch: Patch
    status: str = "applies"  # Or "merged", "upstreamed" or "conflict", none of which builds.
    refusal: str = ""
    mismatches: tuple[Mismatch, ...] = ()
    left_out: Mapping[str, str] = {}  # The reason, for each file that no wheel gets.
    ways: Mapping[str, list[Rebuilt]] = {}  # For each native file, the sources to recompile.
    refused_file: str = ""  # The file whose change could not reach the wheel, if that is the cause.

    @property
    def compiled(self) -> tuple[str, ...]:
        """The extensions that must be compiled because of this patch."""
        return tuple(sorted({way.extension for ways in self.ways.values() for way in ways}))

    def refused(self, cause: object, file: str = "") -> "Outcome":
        """Return this patch's outcome as a conflict with that cause."""
        mismatch = Mismatch(self.patch.diff.paths[0], str(cause))
        return Outcome(self.patch, "conflict", str(cause), (mismatch,), refused_file=file)


class Plan(NamedTuple):
    """The patched source tree, and each patch's outcome."""

    target: Target
    tree: PatchedTree  # With the patches that fit.
    outcomes: list[Outcome]
    requirements: Requirements
    native: "NativeChanges | None"  # Only if the series reaches compiled code, or on request.

    @property
    def files(self) -> Files:
        """The files that change in the wheel, by their names there."""
        source = self.tree.source
        return {
            path.removeprefix(SITE): file
            for path, file in sorted(self.tree.changes.items())
            if _ships(source, path) and file != source.get(path)
        }

    @property
    def stale(self) -> list[str]:
        """The extensions that must be compiled."""
        return sorted(self.native.rebuilt) if self.native else []

    @property
    def refusal(self) -> str:
        """The reason why the first refused patch cannot be built, or an empty string."""
        return next((outcome.refusal for outcome in self.outcomes if outcome.refusal), "")

    def accepted(self) -> "Plan":
        """Raise if a patch is refused. Otherwise tell the user which files are left out."""
        if self.refusal:
            raise InputError(self.refusal)
        for outcome in self.outcomes:
            for path, reason in outcome.left_out.items():
                note(f"{outcome.patch.source}: {path} is left out: {reason}")
        return self


def pinned_cmake() -> Path:
    """Return the folder of the pinned CMake, which is downloaded on first use."""
    from enginekiln.fetch.toolchains import installed

    return installed("cmake")


def make_plan(
    base: SourceTree,
    patches: list[Patch],
    target: Target,
    cmake: Callable[[], Path] = pinned_cmake,
    *,
    list_extensions: bool = False,
    is_complete: bool = True,
    also_read: "AlsoRead | None" = None,
) -> Plan:
    """Apply the patches in order, skipping any that does not fit, and record each outcome.

    With `list_extensions`, CMake's files are read even if no patch changes native code. Unless the
    series `is_complete`, its imports are not checked, as a patch that is to come may mend them.
    `also_read` adds the headers that only a compiler can find. A fork whose own native changes
    cannot be compiled raises an error, as no patch is to blame.
    """
    tree = PatchedTree(base)
    paths = [*base.compiled_from, *(path for patch in patches for path in _paths(tree, patch))]
    is_asked = list_extensions or any(_depends_on_vendor(base, path) for path in paths)
    if is_asked and (holds_kernels(base.engine) or backend_named_in(base.wheel.name.version)):
        from enginekiln.wheels.binaries import backend_of_wheel

        target = target.for_vendor(backend_of_wheel(base.wheel))
    for path in base.compiled_from:
        if is_cmake_source(path) and (cause := _vendors_refusal(base, path, target)):
            raise InputError(f"the source tree changes {path}, which {cause}.")
    if list_extensions or any(map(is_cmake_source, paths)):
        target = _with_cuda_of(base, target)
    compiles = bool(base.engine.compiles and target.toolchain and base.get("CMakeLists.txt"))
    outcomes = [_apply(tree, patch, compiles, target) for patch in patches]
    requirements, listing = _requirements(tree, outcomes)
    native = None
    if compiles:
        native = _native(tree, outcomes, cmake, target, list_extensions, also_read or {})
    elif forked := [p for p in _forked(base) if base.engine.role(p) is Role.NATIVE]:
        raise InputError(
            f"the source tree changes {forked[0]}, and enginekiln has no compiler for CUDA "
            f"{target.cuda} on {target.cpu}. Give --binaries a wheel for CUDA 13."
        )
    traced = [_trace_files(tree, each, listing, native) for each in outcomes]
    plan = Plan(target, tree, traced, requirements, native)
    return check_imports(plan) if is_complete else plan


def check_imports(plan: Plan) -> Plan:
    """Refuse each patch that leaves a module which is sure to fail when it is imported."""
    # A patch that was not applied may hold what the others need.
    if not plan.tree.changes or any(outcome.status == "conflict" for outcome in plan.outcomes):
        return plan
    from enginekiln.patches.names.faults import find_faults, refusals

    source, outcomes = plan.tree.source, list(plan.outcomes)
    faults = find_faults(source.wheel, plan.files, plan.target.python)
    for at, cause in refusals(faults, [each.patch for each in outcomes], source.engine).items():
        outcomes[at] = outcomes[at].refused(cause)
    return plan._replace(outcomes=outcomes)


def _is_gpu_source(base: SourceTree, path: str) -> bool:
    """Say whether a file may go into the GPU libraries of any vendor's build."""
    is_native = base.engine.role(path) in (Role.NATIVE, Role.OTHER_DEVICE)
    return is_native and not _NOT_FOR_GPUS.match(path)


def _depends_on_vendor(base: SourceTree, path: str) -> bool:
    """Say whether what a change to a file does depends on the GPUs that the base is for."""
    engine = base.engine
    is_listing = path in engine.requirements or engine.lists_rocm_requirements(path)
    return is_listing or _is_gpu_source(base, path)


def _vendors_refusal(base: SourceTree, path: str, target: Target) -> str:
    """Say why a file cannot change in a base whose libraries stay whole, or return ""."""
    if target.backend.changes_libraries or not _depends_on_vendor(base, path):
        return ""
    platform = target.backend.platform
    if not _is_gpu_source(base, path):
        return (
            f"enginekiln does not read for {platform}. Remove that file's hunks, and change the "
            "package with `enginekiln pin LANE LANE --with`"
        )
    return (
        f"goes into {base.engine.name}'s binaries for {platform}. enginekiln compiles no HIP or "
        "C++ for those, so they would be older than the change. Leave it out, or build a wheel "
        "with upstream's tools and name that as the base"
    )


def _with_cuda_of(base: SourceTree, target: Target) -> Target:
    """Give the target the CUDA version of the release's binaries, unless a lock has told it."""
    if target.cuda or not base.engine.compiles:
        return target
    from enginekiln.wheels.binaries import linked_libraries

    linked = linked_libraries(base.wheel.path)
    return target._replace(cuda=target.backend.needed_major(base.wheel.name.version, linked))


def _paths(tree: PatchedTree, patch: Patch) -> list[str]:
    return list(map(tree.source.engine.tree_path, patch.diff.paths))


def _forked(base: SourceTree) -> list[str]:
    """List the C++, CUDA and CMake files in which a fork differs from its binaries."""
    return list(filter(is_cmake_source, base.compiled_from))


def _ships(base: SourceTree, path: str) -> bool:
    """Say whether a file of the source tree is in the wheel, or is new and would be."""
    if base.engine.role(path) is not Role.SHIPPED:
        return False
    return path.removeprefix(SITE) in base.wheel or base.get(path) is None


def _lacks_sources(base: SourceTree, path: str) -> bool:
    """Say whether a file could be compiled, if the lane pinned the sources that it is among."""
    external = external_of(path)
    is_pinned = any(p.startswith(external.folder) for p in base.paths) if external else base.sdist
    return base.engine.compiles and is_cmake_source(path) and not is_pinned


def _refusals(
    tree: PatchedTree, patch: Patch, compiles: bool, target: Target
) -> Iterator[tuple[str, str]]:
    """Yield each file of a patch whose change could not reach the wheel, with a message."""
    engine = tree.source.engine
    for path in _paths(tree, patch):
        role = engine.role(path)
        if cause := _vendors_refusal(tree.source, path, target):
            yield path, f"{patch.source} changes {path}, which {cause}."
        if role is Role.NATIVE and target.toolchain and _lacks_sources(tree.source, path):
            yield path, f"{patch.source} changes {path}, {_NO_SOURCES}"
        is_read = role is Role.REQUIREMENTS and tree.source.sdist
        if role in _REFUSALS and not is_read and not (compiles and is_cmake_source(path)):
            binary = f"{engine.name}'s " + ("Rust programs" if "rust" in path else "binaries")
            lacks = target.cuda and not target.toolchain and is_cmake_source(path)
            because = f", as it has no compiler for CUDA {target.cuda}" if lacks else ""
            cause = _REFUSALS[role].format(package=engine.package, binary=binary, because=because)
            yield path, f"{patch.source} changes {path}, which {cause}."


def _apply(tree: PatchedTree, patch: Patch, compiles: bool, target: Target) -> Outcome:
    """Apply one patch to the tree, unless it is refused."""
    outcome = Outcome(patch)
    path, cause = next(_refusals(tree, patch, compiles, target), ("", ""))
    try:
        try:
            files = tree.result_of(patch)
        except PatchConflictError as error:
            from enginekiln.patches.merging import merge

            status, files, mismatches = merge(tree, patch)
            outcome = Outcome(patch, status, cause or str(error), mismatches)
        if cause and outcome.status != "upstreamed":
            return outcome.refused(cause, path)
        if files.get(init := guard.init_path(tree.source.engine), True) is None:
            return outcome.refused(
                f"{patch.source} deletes {init}, which the package needs. Keep it."
            )
        tree.commit(patch, files)
    except InputError as error:
        return outcome.refused(error)
    return outcome


def _touching(
    tree: PatchedTree, outcomes: list[Outcome], wanted: Callable[[str], bool]
) -> list[int]:
    """Return the indexes of the applied patches that change a wanted path."""
    fitting = (at for at, outcome in enumerate(outcomes) if outcome.status in ("applies", "merged"))
    return [at for at in fitting if any(map(wanted, _paths(tree, outcomes[at].patch)))]


def _requirements(tree: PatchedTree, outcomes: list[Outcome]) -> tuple[Requirements, set[str]]:
    """Return the changed requirements, and the files that list any. A fault refuses its patch."""
    role, listing = tree.source.engine.role, set[str]()
    if touching := _touching(tree, outcomes, lambda path: role(path) is Role.REQUIREMENTS):
        from enginekiln.patches import requirements

        try:
            requirements.listed(tree, listing)
            return requirements.changes(tree), listing
        except InputError as error:
            outcome = outcomes[touching[-1]]
            outcomes[touching[-1]] = outcome.refused(f"with {outcome.patch.source}, {error}")
    return {}, listing


def _native(
    tree: PatchedTree,
    outcomes: list[Outcome],
    cmake: Callable[[], Path],
    target: Target,
    list_extensions: bool,
    also_read: "AlsoRead",
) -> "NativeChanges | None":
    """Find what to recompile for the whole series, as one patch may add what the next one lists."""
    patched = [path for path in tree.changes if is_cmake_source(path) and not path.endswith(".md")]
    touched = list(dict.fromkeys([*patched, *_forked(tree.source)]))
    if not touched and not list_extensions:
        return None
    from enginekiln.steps.native import changes, forks
    from enginekiln.steps.native.cmake import Tools

    if not list_extensions and not changes.reaches_cuda(touched, tree):
        return None
    tools = Tools(cmake(), target.cpu)
    try:
        found = changes.find_changes(touched, tree, tools, also_read, with_usual(target.archs))
    except InputError as error:
        if not patched:
            raise
        last = _touching(tree, outcomes, is_cmake_source)[-1]
        patch = outcomes[last].patch
        path = next(filter(is_cmake_source, _paths(tree, patch)))
        outcomes[last] = outcomes[last].refused(f"with {patch.source}, {error}", path)
        return None
    forks.require_compilable(found, tree)
    return found


def _trace_files(
    tree: PatchedTree, outcome: Outcome, listing: set[str], native: "NativeChanges | None"
) -> Outcome:
    """Record which of a patch's files are compiled or left out, and refuse a useless patch."""
    if outcome.status not in ("applies", "merged"):
        return outcome
    paths, role = _paths(tree, outcome.patch), tree.source.engine.role
    users, refusals = (native.users, native.refusals) if native else ({}, {})
    if refused := [path for path in paths if path in refusals]:
        return outcome.refused(f"{outcome.patch.source} {refusals[refused[0]]}", refused[0])
    left_out = {
        path: "it is for another device than CUDA"
        if role(path) is Role.OTHER_DEVICE
        else "no wheel holds it"
        for path in paths
        if not (_ships(tree.source, path) or path in users or path in listing)
    }
    if left_out.keys() == set(paths):
        return outcome.refused(
            f"{outcome.patch.source} changes only {outcome.patch.diff.paths[0]} and other "
            "files that no wheel holds. Remove it from the series."
        )
    ways = {path: users[path] for path in paths if users.get(path)}
    idle = (path for path in paths if path in users and path not in ways)
    left_out |= dict.fromkeys(idle, "it changes no source, and no command that compiles one")
    return outcome._replace(left_out=left_out, ways=ways)
