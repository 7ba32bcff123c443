"""The steps that build one package's wheel, and the version that the wheel gets."""

# Few builds compile anything, and the others must not pay for importing that.
# ruff: noqa: PLC0415

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from enginekiln.base.errors import InputError
from enginekiln.engines import engine_named
from enginekiln.engines.engine import is_cmake_source
from enginekiln.engines.source import open_tree
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import BACKENDS, Archs, format_archs, require_vendor, with_usual
from enginekiln.lanes.releases import derived_folder, sources_folder
from enginekiln.lanes.source_overlay import SOURCES
from enginekiln.lanes.target import Target
from enginekiln.patches.series import UNPATCHED, patch_set
from enginekiln.pipeline.runner import Runner
from enginekiln.pipeline.selection import Series
from enginekiln.pipeline.step import Argument, Cache, Output, Step, Tool
from enginekiln.steps.overlay import OVERLAY
from enginekiln.steps.plan import Plan, make_plan
from enginekiln.wheels.manifest import built_version, packages_suffix
from enginekiln.wheels.wheel import WheelName

if TYPE_CHECKING:
    from enginekiln.steps.native.jobs import ExtensionJobs

SEVERAL = "several"


def step_name(subject: str, archs: Archs, action: str) -> str:
    """Name a step, as in `vllm.sm120.prune`. One that no architecture changes is given none."""
    return ".".join([subject, *([SEVERAL] if len(archs) > 1 else map(str, archs)), action])


class Package:
    """A release with its patches. With `keep_code`, its libraries keep all their GPU code."""

    def __init__(self, series: Series, runner: Runner, keep_code: bool = False) -> None:
        self.spec, self.patches, self.name = series.spec, series.patches, series.package
        self.runner, self._keep_code = runner, keep_code
        self._jobs: dict[Archs, list[ExtensionJobs]] = {}
        self._plans: dict[Archs, Plan | None] = {}
        release = self.spec.release
        self._file = WheelName.parse(release.wheel.file)
        # The unpatched wheel, and an archive of the sources that the wheel lacks.
        self.upstream: Pin | Output = release.wheel
        self.sources: Output | None = None
        cache = Cache(lambda _key: sources_folder(release))
        sources: dict[str, Argument] = {
            "sdist": release.sdist,
            "externals": release.externals_in_tree,
            "names": [pin.name for pin in release.externals_in_tree],
        }
        if release.source:
            self._file = self._file._replace(version=release.version)
            files = {"wheel": release.wheel, "source": release.source, **sources}
            combined = Step(
                step_name(self.name, (), f"combine.{self.spec.target.cpu}"),
                "sources.combine",
                {**files, "version": release.version},
                f"Laying {release} over the binaries of {release.wheel.file}",
                [str(self._file), SOURCES],
                cache,
            )
            self.upstream, self.sources = combined.output, Output(combined, SOURCES)
        elif sdist := release.sdist:
            name, message = step_name(self.name, (), "index"), f"Indexing {sdist.file}"
            sources["folders"] = list(release.folders)
            indexed = Step(name, "sources.index", sources, message, [SOURCES], cache)
            self.sources = indexed.output

    @property
    def cache(self) -> Cache:
        """The place for what is made from the release alone."""
        return Cache(lambda key: derived_folder(*self.spec.release.pins) / key)

    @cached_property
    def label(self) -> str:
        """The part of the version that tells these patches and overrides from all others."""
        return patch_set(self.patches) + packages_suffix(self.spec.packages)

    def version(self, archs: Archs, label: str) -> str:
        """Return the version of a wheel that is built from this release."""
        return built_version(self._file.version, archs, label)

    def native_plan(self, archs: Archs) -> Plan | None:
        """Return the series' plan, if it may need a compiler. It tells which sources to compile."""
        # Upstream's build has sources that only one architecture gets. The usual ones share a plan.
        if (planned := with_usual(archs)) not in self._plans:
            self._plans[planned] = self._plan_for(self.spec.target.on(*planned))
        return self._plans[planned]

    def _plan_for(self, target: Target) -> Plan | None:
        engine, compile_all = engine_named(self.name), self.spec.compiling.extensions
        if not (engine and engine.compiles):
            return None
        paths = (engine.tree_path(path) for patch in self.patches for path in patch.diff.paths)
        is_needed = compile_all or any(map(is_cmake_source, paths))
        if not (is_needed or self.spec.release.source):
            return None
        files = map(self.runner.path, filter(None, [self.upstream, self.sources]))
        with open_tree(*files) as tree:
            if not (is_needed or any(map(is_cmake_source, tree.compiled_from))):
                return None
            make = partial(make_plan, tree, self.patches, target, list_extensions=compile_all)
            plan = make(lambda: self.runner.tool("cmake"))
            if plan.native and not plan.refusal:
                from enginekiln.pipeline.graph.extensions import unlisted_headers

                if also_read := unlisted_headers(self, plan.native):
                    return make(lambda: self.runner.tool("cmake"), also_read=also_read)
            return plan

    def jobs(self, archs: Archs) -> "list[ExtensionJobs]":
        """List the extensions to rebuild, each with the sources to compile."""
        if not (plan := self.native_plan(archs)):
            return []
        if plan.refusal:
            raise InputError(plan.refusal)
        require_vendor(
            plan.target.backend, archs or plan.target.archs, self.spec.release.wheel.file
        )
        if archs not in self._jobs:
            from enginekiln.steps.native.jobs import jobs_of

            plan = plan._replace(target=plan.target.on(*archs))
            self._jobs[archs] = list(jobs_of(plan, self.spec.compiling.extensions))
        return self._jobs[archs]

    def apply(self, archs: Archs) -> Step:
        """Return the step that applies the patches, and writes any compile jobs."""
        extensions = self.jobs(archs)
        jobs = [job.name for each in extensions for job in (*each.compiles, *each.stock)]
        links = [name for extension in extensions for name in extension.outputs]
        native = plan.native if (plan := self.native_plan(archs)) else None
        # Only compile jobs depend on the GPU. Without them, all architectures share this step.
        archs = archs if extensions else ()
        arguments: dict[str, Argument] = {
            "wheel": self.upstream,
            "sources": self.sources,
            "patches": self.patches,
            "target": self.spec.target.on(*archs),
            "packages": json.dumps(self.spec.packages),
            "cmake": Tool("cmake") if native else None,
            "compile_all": bool(native) and self.spec.compiling.extensions,
            "also_read": json.dumps(native.patched.also_read) if native else None,
            "jobs": jobs,
        }
        return Step(
            step_name(self.name, archs, "apply"),
            "series.apply_patches",
            arguments,
            f"Applying the patches to {self.spec.release}",
            [OVERLAY, *links, *(f"{job}.zip" for job in jobs)],
        )

    def _recorded_ptx(self, archs: Archs) -> list[str]:
        """List this package's PTX that the driver compiled when the recipe was warmed."""
        if not self.spec.recipe or self._keep_code:
            return []
        from enginekiln.lanes.recordings import recordings_for

        # Bazel names a wheel for several architectures before it knows which those are.
        chosen = with_usual(archs) if len(archs) > 1 else archs
        recordings = recordings_for(self.spec.recipe, self.spec.target.cpu, chosen)
        pieces = {piece.partition("/") for each in recordings for piece in each.ptx}
        return sorted(name for package, _, name in pieces if package == self.name)

    def prune(self, archs: Archs) -> Step:
        """Return the step that writes the unpatched wheel for the architectures."""
        spec, cubins = self.spec, []
        if spec.compiles_ptx or (recorded := self._recorded_ptx(archs)):
            from enginekiln.pipeline.graph.compiles import compile_ptx

            cubins = compile_ptx(self, archs, None if spec.compiles_ptx else recorded)
        replaced = spec.lane.replaced if spec.lane and spec.is_whole_lane else ()
        arguments: dict[str, Argument] = {
            "wheel": self.upstream,
            "target": spec.target.on(*archs),
            "requirements": [] if self._keep_code else list(map(str, replaced)),
            "cubins": cubins,
            "keep_code": self._keep_code,
        }
        return Step(
            step_name(self.name, archs, "prune"),
            "wheel.prune",
            arguments,
            f"Preparing {self._file} for {format_archs(archs)}",
            [str(self._file._replace(version=self.version(archs, UNPATCHED)))],
            self.cache,
            memory_gb=2,  # The largest library has 1.1 GB.
        )

    def wheel(self, archs: Archs, modules: Sequence[Output] = (), modules_label: str = "") -> Step:
        """Return the step that writes the patched wheel, with any prebuilt modules in it."""
        if lane := self.spec.lane:
            require_vendor(BACKENDS[lane.vendor], archs, f"the runtime of {lane.release}")
        applied, pruned, libraries = self.apply(archs), self.prune(archs).output, []
        if self.jobs(archs):
            from enginekiln.pipeline.graph.extensions import compile_extensions

            libraries = compile_extensions(self, archs, applied, pruned)
        # These give other bytes from the same patches, so pip must see another version.
        label = self.label + ".compiled" * bool(libraries and self.spec.compiling.extensions)
        label += modules_label + ".cubins" * self.spec.compiles_ptx
        if not self.spec.compiles_ptx and (recorded := self._recorded_ptx(archs)):
            label += ".c" + hashlib.sha256(repr(recorded).encode()).hexdigest()[:8]
        file = str(self._file._replace(version=self.version(archs, label)))
        arguments: dict[str, Argument] = {
            "overlay": applied.output,  # First, as a patch that does not fit is the usual fault.
            "pruned": pruned,
            "compiled": [*libraries, *modules],
            "label": label,
            "target": self.spec.target.on(*archs),
            "keep_code": self._keep_code,
        }
        name = step_name(self.name, archs, "wheel_with_modules" if modules else "wheel")
        return Step(name, "wheel.assemble", arguments, f"Assembling {file}", [file])
