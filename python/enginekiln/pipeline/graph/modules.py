"""The steps that build a package's JIT modules: one for each source, and one for each link.

    list (while the graph is made)     describe ─► compile each source ─► link

The listing only decides which steps there are, so it is cached, and few patches repeat it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

from enginekiln.base.errors import InputError
from enginekiln.base.folders import required_lock
from enginekiln.base.reporting import warn
from enginekiln.engines import ENGINES, flashinfer, jit_of
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.gpu.arch import Arch, Archs, format_archs
from enginekiln.lanes.releases import derived_folder
from enginekiln.pipeline.graph.compiles import COMPILED, compile_job, gcc_for
from enginekiln.pipeline.graph.module_choice import ModuleChoice, Wanted
from enginekiln.pipeline.graph.module_memory import memory_gb
from enginekiln.pipeline.graph.package import Package, step_name
from enginekiln.pipeline.step import Argument, Cache, Data, Output, Step
from enginekiln.steps.compiler import job_name
from enginekiln.steps.overlay import OVERLAY, Overlay
from enginekiln.steps.prebuilt.describing import HEADERS, job_file, module_file
from enginekiln.steps.prebuilt.linking import LIBRARY
from enginekiln.steps.prebuilt.listing import CHECKED, LISTING, Listed, Listing
from enginekiln.wheels.archive import Archive

_CACHE = Cache(lambda key: derived_folder() / key)


@dataclass
class _Library:
    """One library to build, which several modules may give."""

    module: str  # The first of those.
    path: str
    is_default: bool
    sources: set[str] = field(default_factory=set)
    # It gets code for each architecture that could ask for it, as FlashInfer would load it there.
    able: set[Arch] = field(default_factory=set)
    needed: set[Arch] = field(
        default_factory=set
    )  # It is built only for a build with one of these.


def _names(archs: set[Arch]) -> list[str]:
    return list(map(str, sorted(archs)))


class ModuleBuilder:
    """Makes the steps for the modules of one package."""

    def __init__(self, choice: ModuleChoice, package: Package) -> None:
        self._choice, self._package, self._lane = choice, package, choice.lane
        self._engine, self._jit = ENGINES[package.name], jit_of(package.name)
        self._changes = [file for patch in package.patches for file in patch.diff.files]

    def build(self, archs: Archs) -> dict[str, Argument]:
        """Return the modules' descriptions and libraries, as a packing step takes them."""
        wanted = self._choice.wanted(self._package.name, archs)
        listings = {arch: self.listing(arch, list(wanted)) for arch in archs}
        checks = list(self._checks(wanted, listings))
        modules, libraries = [], []
        for name, group in self._groups(_libraries(wanted, listings)).items():
            described = self._describe(name, group, archs)
            for library in group:
                modules.append(Output(described, module_file(library.path)))
                libraries.append(self._link(library, described, archs))
        return {"checks": checks, "modules": modules, "libraries": libraries}

    def listing(self, arch: Arch, names: Sequence[str]) -> dict[str, Listed]:
        """Find each module's library and sources. This runs the generators, unless it is cached."""

        def run(overlay: Data | None) -> Listing:
            unpacked = Step(
                step_name(self._package.name, (), "unpack"),
                "prebuilt.generators.unpack",
                self._unpacking(overlay),
                f"Unpacking the generators of {self._package.spec.release}",
            )
            step = Step(
                step_name(self._package.name, (arch,), "listing"),
                "prebuilt.listing.list_modules",
                {
                    "package": self._package.name,
                    "unpacked": unpacked.output,
                    "names": sorted(set(names)),
                    "target": self._lane.target.on(arch),
                },
                f"Listing the sources of the modules of {self._package.spec.release} for {arch}",
                [LISTING],
                _CACHE,
            )
            return Listing.load(self._package.runner.path(step.output))

        try:
            unpatched = run(None)
        except InputError:
            if not self._overlay(self._engine.generator_paths):
                raise
            return run(self._changed_files).modules  # A patch may be just what mends it.
        # A new or deleted file counts too, as a generator may have looked for it.
        paths = (path for file in self._changes if file.old != file.new for path in file.paths)
        moved = (self._engine.tree_path(path) for path in paths)
        is_changed = any(path.startswith(self._engine.generator_paths) for path in moved)
        is_changed |= not self._patched_paths.isdisjoint(unpatched.read)
        return (run(self._changed_files) if is_changed else unpatched).modules

    @cached_property
    def _patched_paths(self) -> set[str]:
        return {self._engine.tree_path(path) for file in self._changes for path in file.paths}

    def _overlay(self, folders: tuple[str, ...]) -> Output | None:
        """Return the patched files, unless none is in these folders: no edit then matters."""
        is_patched = any(path.startswith(folders) for path in self._patched_paths)
        return self._package.apply(()).output if is_patched else None

    @cached_property
    def _changed_files(self) -> Data:
        """The patched files that generators may read, which an edit of another leaves the same."""
        applied = self._package.runner.path(self._package.apply(()).output)
        with Archive(applied) as archive:
            files, folders = Overlay.read(archive).files.items(), self._engine.generator_paths
            part = Overlay({path: file for path, file in files if path.startswith(folders)})
            part.write(path := applied.with_name(f"generators.{OVERLAY}"))
        return Data(OVERLAY, path.read_bytes())

    def _pins(self, names: Sequence[str]) -> list[Pin]:
        return [pin for pin in self._lane.runtime if pin.name in names]

    def _unpacking(self, overlay: Output | Data | None) -> dict[str, Argument]:
        """Return the arguments with which a step unpacks the generators."""
        # The lane's own ninja may be for another CPU than the one that builds.
        tools = [*self._pins(flashinfer.GENERATOR_TOOLS), *read_lock(required_lock("ninja"))]
        name, wheel = self._package.name, self._package.upstream
        return {"package": name, "wheel": wheel, "overlay": overlay, "tools": tools}

    def _checks(
        self, wanted: dict[str, Wanted], listings: dict[Arch, dict[str, Listed]]
    ) -> Iterator[Output]:
        """Refuse a listed module or set that cannot be built, and warn of any other module."""
        archs = tuple(listings)

        def refusal(name: str, message: str, unless: set[Arch], arch: str = "") -> Output:
            return Step(
                step_name(self._package.name, archs, f"check.{job_name(name + arch)}"),
                "prebuilt.listing.refuse",
                {
                    "message": message,
                    "unless": _names(unless),
                    "target": self._lane.target.on(*archs),
                },
                "Checking the modules",
                [CHECKED],
                arch=arch,
            ).output

        for arch in archs:
            yield from (
                refusal(text, text, set(), str(arch)) for text in self._choice.refusals(arch)
            )
        for name, reason in wanted.items():
            found = {arch: listings[arch][name] for arch in archs if arch in reason.archs}
            if not (failed := next((each for each in found.values() if each.fault), None)):
                continue
            able = {arch for arch, each in found.items() if not each.fault}
            if not reason.listed_at:
                warn(f"{name} is not prebuilt: {failed.fault.partition('. It has: ')[0]}")
            elif failed.is_unknown and not able:
                sets = f"\nThe sets are: {' '.join(self._choice.sets)}" * bool(self._choice.sets)
                raise InputError(
                    f"{reason.listed_at}: unknown module {name!r}: {failed.fault}{sets}"
                )
            else:
                message = (
                    f"{reason.listed_at}: cannot prebuild the module {name!r} for this GPU: "
                    f"{failed.fault}\nRemove it from 'modules', and it is compiled at first use."
                )
                yield refusal(name, message, able)

    def _groups(self, libraries: list[_Library]) -> dict[str, list[_Library]]:
        """Divide libraries among describing steps, so that a lane shares them with its recipes."""
        groups: dict[str, list[_Library]] = {}
        for library in libraries:
            name = f"module.{job_name(library.path)}"
            if self._jit.has_small_modules:
                name = "modules" if library.is_default else "more_modules"
            groups.setdefault(name, []).append(library)
        return groups

    def _describe(self, name: str, group: list[_Library], archs: Archs) -> Step:
        """Return the step that writes the jobs. Only a job that differs is compiled again."""
        jobs = [job_file(each.path, source) for each in group for source in sorted(each.sources)]
        overlay = self._overlay(self._engine.generator_paths)
        # Only a wheel for one architecture has groups of several libraries.
        able, needed = _names(group[0].able), _names(group[0].needed)
        what = PurePath(group[0].path).stem if len(group) == 1 else "its modules"
        return Step(
            step_name(self._package.name, archs, name),
            "prebuilt.describing.describe_modules",
            {
                **self._unpacking(overlay),
                "names": [each.module for each in group],
                "target": self._lane.target.on(*archs),
                "jobs": jobs,
                "only_for": able,
                "needed_by": needed,
            },
            f"Reading how {self._package.spec.release} compiles {what}",
            [*(module_file(each.path) for each in group), *jobs],
            # The engine's patches change with every edit, and would only fill the cache.
            None if overlay and self._engine.serves else _CACHE,
            arch=" ".join(needed),
        )

    def _headers(self, library: _Library) -> list[Output]:
        """Return the archives of headers that every source of a library gets."""

        def pack(name: str, arguments: dict[str, Argument]) -> Output:
            name, message = step_name(self._package.name, (), name), "Packing headers for modules"
            function = "prebuilt.describing.pack_headers"
            return Step(name, function, arguments, message, [HEADERS], _CACHE).output

        folders = self._jit.shared_headers
        wheels = [
            *([self._package.upstream] if folders else []),
            *self._pins(flashinfer.HEADER_TOOLS),
        ]
        arguments: dict[str, Argument] = {"overlay": self._overlay(folders), "folders": [*folders]}
        usual = pack("module_headers", {"wheels": wheels, **arguments})
        more = pack("more_module_headers", {"wheels": self._pins(flashinfer.MORE_HEADER_TOOLS)})
        return [usual] if library.is_default else [usual, more]

    def _link(self, library: _Library, described: Step, archs: Archs) -> Output:
        """Compile each source of a library, and link them."""
        target, stem = self._lane.target.on(*archs), PurePath(library.path).stem
        headers = self._headers(library)
        objects = [
            compile_job(
                Output(described, job_file(library.path, source)),
                headers,
                target,
                f"{PurePath(source).name} of {stem}",
                memory_gb(stem, source),
            )
            for source in sorted(library.sources)
        ]
        module = Output(described, module_file(library.path))
        return Step(
            step_name(self._package.name, archs, f"link.{job_name(library.path)}"),
            "prebuilt.linking.link_module",
            {"module": module, "objects": objects, "gcc": gcc_for(target)},
            f"Linking {stem} for {format_archs(archs)}",
            [LIBRARY],
            COMPILED,
            code=["steps/compiler.py", "steps/prebuilt/linking.py"],
            memory_gb=2,
            arch=described.arch,
        ).output


def _libraries(
    wanted: dict[str, Wanted], listings: dict[Arch, dict[str, Listed]]
) -> list[_Library]:
    """Merge what each architecture lists, so that each library is built once."""
    libraries: dict[str, _Library] = {}
    for name, reason in wanted.items():
        for arch, listing in listings.items():
            if not (listed := listing[name]).fault:
                new = _Library(name, listed.library, reason.is_default)
                library = libraries.setdefault(listed.key or listed.library, new)
                library.sources.update(listed.sources)
                library.able.add(arch)
                library.needed.update({arch} & set(reason.archs))
    return [library for library in libraries.values() if library.needed]
