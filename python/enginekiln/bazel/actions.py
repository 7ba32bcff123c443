"""The entry point of Bazel's actions. Each imports only what it needs, to start sooner."""

# ruff: noqa: PLC0415

import os
import sys
from pathlib import Path

from enginekiln.base.errors import InputError, exit_code_of
from enginekiln.lanes.target import Target


def name_series(folder: str, original: str) -> None:
    """Print what Bazel must know before any action runs: the patch set, and if it may compile.

    `folder` is a copy of the files at the top of the `original`.
    """
    from enginekiln.engines.engine import is_cmake_source
    from enginekiln.patches.series import patch_set, read_series, strays

    Path(folder).mkdir(exist_ok=True)
    # So that the plan, which sees only the copy, finds what a subfolder hides.
    for stray in strays(Path(original)):
        Path(folder, stray).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, stray).touch()
    try:
        patches = read_series(Path(folder))
        native = any(is_cmake_source(path) for patch in patches for path in patch.diff.paths)
        print(patch_set(patches), "native" if native else "")
    except (InputError, OSError):
        # The patch action reports it, and only to those who build this lane.
        print("invalid")


def describe_lane(lock: str, patches: str = "") -> None:
    """Print the wheels that ask for the lane's own packages, and its companions' series."""
    import json

    from enginekiln.lanes.lane import Lane
    from enginekiln.patches.series import companion_folders
    from enginekiln.wheels.manifest import packages_suffix

    lane = Lane.read(Path(lock))
    chosen = lane.packages_for(lane.release.wheel.name)
    folders = companion_folders(Path(patches)) if patches else {}
    series = {lane.companion(name)[0].name: folder.name for name, folder in folders.items()}
    print(json.dumps([{"packages": json.dumps(chosen), "suffix": packages_suffix(chosen)}, series]))


def overlay_source(binaries: str, built_from: str, source: str, version: str, folder: str) -> None:
    from enginekiln.lanes import source_overlay

    source_overlay.overlay_source(
        Path(binaries), Path(built_from), Path(source), version, Path(folder)
    )


def index(sdist: str, out: str) -> None:
    from enginekiln.engines.sdist import index_sdist

    index_sdist(Path(sdist), Path(out))


def plan(
    folder: str, shown_as: str, target: str, cmake: str, packages: str, out: str, *base: str
) -> None:
    """`base` is the wheel and any sdist. `cmake` is given for a series that may compile."""
    import json
    import tempfile

    from enginekiln.engines.source import open_tree
    from enginekiln.patches.series import read_series
    from enginekiln.steps.overlay import make_overlay
    from enginekiln.steps.plan import make_plan

    patches = read_series(Path(folder), shown_as) if folder else []
    with open_tree(*map(Path, base)) as tree, tempfile.TemporaryDirectory() as cache:
        os.environ["ENGINEKILN_CACHE"] = cache
        planned = make_plan(tree, patches, Target.parse(target), lambda: Path(cmake))
        make_overlay(planned, json.loads(packages)).write(Path(out))


def list_ptx(upstream: str, folder: str) -> None:
    """Write each container, and print which architectures need it."""
    import json

    from enginekiln.gpu.arch import ARCHITECTURES
    from enginekiln.steps.cubins import write_ptx
    from enginekiln.wheels.wheel import Wheel

    with Wheel(Path(upstream)) as wheel:
        files = write_ptx(wheel, ARCHITECTURES, Path(folder))
    print(json.dumps({str(path): format_archs(tuple(archs)) for path, archs in files.items()}))


def prune(upstream: str, target: str, folder: str, needs: str, *cubins: str) -> None:
    from enginekiln.steps.assembly import prune_wheel
    from enginekiln.wheels.wheel import Wheel

    compiled = {path.name: path.read_bytes() for path in map(Path, cubins)}
    with Wheel(Path(upstream)) as wheel:
        prune_wheel(wheel, Target.parse(target).archs, Path(folder), needs.split(), cubins=compiled)


def pack_headers(kind: str, out: str, *files: str) -> None:
    """`files` are wheels, and upstream's patches to them."""
    from enginekiln.steps.native import headers

    if kind == headers.PYTHON:
        return headers.pack_python(Path(sys.executable), Path(out))
    fixes = [Path(file).read_bytes() for file in files if file.endswith(".patch")]
    return headers.pack(kind, [Path(f) for f in files if f.endswith(".whl")], fixes, Path(out))


def link_extension(target: str, gcc: str, out: str, link: str, pruned: str, *objects: str) -> None:
    from enginekiln.steps.native import linking
    from enginekiln.wheels.wheel import Wheel

    described, paths = linking.Link.parse(Path(link).read_bytes()), list(map(Path, objects))
    with Wheel(Path(pruned)) as wheel:
        linked = linking.link_extension(described, paths, wheel, Target.parse(target), Path(gcc))
    linked.write(Path(out))


def assemble(pruned: str, overlay: str, suffix: str, folder: str, *extensions: str) -> None:
    from contextlib import ExitStack

    from enginekiln.steps.assembly import patch_wheel
    from enginekiln.steps.overlay import Overlay
    from enginekiln.wheels.archive import Archive
    from enginekiln.wheels.wheel import Wheel

    with Wheel(Path(pruned)) as wheel, ExitStack() as stack:
        archives = (stack.enter_context(Archive(Path(path))) for path in (overlay, *extensions))
        changes, *built = map(Overlay.read, archives)
        patch_wheel(wheel, changes, built, Path(folder), suffix)


def audit(built: str, source: str, target: str, out: str) -> None:
    from enginekiln.steps.audit import audit as run_audit
    from enginekiln.wheels.wheel import Wheel

    with Wheel(Path(built)) as wheel, Wheel(Path(source)) as parent:
        run_audit(wheel, parent, Target.parse(target))
    Path(out).touch()


def wheelhouse(lane: str, folder: str, *wheels: str) -> None:
    from enginekiln.lanes.lane import Lane
    from enginekiln.steps.wheelhouse import write_wheelhouse

    write_wheelhouse(Lane.read(Path(lane)), list(map(Path, wheels)), Path(folder))


def bundle(runtime: str, lane: str, folder: str, *wheels: str) -> None:
    from enginekiln.lanes.lane import Lane
    from enginekiln.steps.wheelhouse import write_bundle

    pinned = {path.name: path for path in Path(runtime).iterdir()}
    write_bundle(Lane.read(Path(lane)), list(map(Path, wheels)), pinned, Path(folder))


def pack_conda(kind: str, lock: str, archives: str, folder: str) -> None:
    from enginekiln.fetch.pin import read_lock
    from enginekiln.steps.image import system

    files = {pin: Path(archives, pin.file) for pin in read_lock(Path(lock))}
    if kind == "system":
        system.write_system(files, Path(folder))
    else:
        system.write_python(files, Path(sys.executable), Path(folder))


def pack_runtime(lane: str, runtime: str, folder: str, *built: str) -> None:
    """`built` are the packages that we build."""
    from enginekiln.lanes.lane import Lane
    from enginekiln.steps.image.settings import server_of
    from enginekiln.steps.image.wheels import write_runtime
    from enginekiln.steps.wheelhouse import require_wheels

    lock = Lane.read(Path(lane))
    server_of(lock)
    lock.require_one_cpu()
    require_wheels(lock)
    paths = (Path(runtime, pin.file) for pin in lock.runtime if pin.name not in built)
    write_runtime(paths, Path(sys.executable), Path(folder))


def pack_base(pruned: str, folder: str) -> None:
    from enginekiln.steps.image.wheels import write_base

    write_base(Path(pruned), Path(sys.executable), Path(folder))


def pack_changes(lane: str, folder: str, built: str, pruned: str = "") -> None:
    from enginekiln.lanes.lane import Lane
    from enginekiln.steps.image.wheels import write_changes
    from enginekiln.steps.wheelhouse import require_needs

    require_needs(Path(built), Lane.read(Path(lane)))
    write_changes(Path(built), Path(pruned) if pruned else None, Path(sys.executable), Path(folder))


def image(name: str, lane: str, target: str, folder: str, *parts: str) -> None:
    from enginekiln.lanes.lane import Lane
    from enginekiln.steps.image.layer import LayerSet
    from enginekiln.steps.image.layout import ImageContents, fill
    from enginekiln.steps.image.settings import settings

    lock, read = Lane.read(Path(lane)), [LayerSet.read(Path(part)) for part in parts]
    started = settings(lock, None)
    contents = ImageContents(name, lock.release, Target.parse(target), read, lock.runtime, started)
    # A new hard link changes a file's status, and Bazel would then hash its gigabytes again.
    fill(contents, Path(folder), os.symlink)


def describe_modules(
    modules: str, target: str, folder: str, upstream: str, overlay: str, *tools: str
) -> None:
    import json

    from enginekiln.steps.overlay import Overlay
    from enginekiln.steps.prebuilt.choice import Modules
    from enginekiln.steps.prebuilt.recipes import write_recipes
    from enginekiln.wheels.archive import Archive
    from enginekiln.wheels.wheel import Wheel

    chosen, wheels = Modules(*json.loads(modules)), list(map(Path, tools))
    with Wheel(Path(upstream)) as wheel, Archive(Path(overlay)) as changes:
        write_recipes(
            wheel, Overlay.read(changes), wheels, chosen, Target.parse(target), Path(folder)
        )


def pack_modules(package: str, index: str, target: str, out: str) -> None:
    from enginekiln.steps.prebuilt import packing
    from enginekiln.steps.prebuilt.choice import file_stem
    from enginekiln.steps.prebuilt.recipes import read_index

    recipes = read_index(Path(index))
    libraries = {name: Path(index).with_name(f"{file_stem(name)}.so") for name in recipes}
    if out.endswith(".whl"):
        packing.write_own_wheel(package, recipes, libraries, Target.parse(target), Path(out))
    else:
        packing.package_files(recipes, libraries).write(Path(out))


def join_modules(out: str, *parts: str) -> None:
    from enginekiln.steps.prebuilt.packing import join_own_wheels

    join_own_wheels(list(map(Path, parts)), Path(out))


def pack_seed(installer: str, index: str, out: str) -> None:
    from enginekiln.steps.prebuilt.packing import write_seed_wheel

    write_seed_wheel(installer, Path(index), Path(out))


def pack_kernels(out: str, *members: str) -> None:
    """Each member is given as `name=path`."""
    from enginekiln.steps.kernel_wheel import pack_kernel_wheel

    pairs = (member.partition("=") for member in members)
    pack_kernel_wheel({name: Path(path) for name, _, path in pairs}, Path(out))


def audit_kernels(built: str, target: str, out: str) -> None:
    from enginekiln.steps.kernel_wheel import audit_kernel_wheel
    from enginekiln.wheels.wheel import Wheel

    with Wheel(Path(built)) as wheel:
        audit_kernel_wheel(wheel, Target.parse(target))
    Path(out).touch()


if __name__ == "__main__":
    action = globals()[sys.argv[1]]
    sys.exit(exit_code_of(lambda: action(*sys.argv[2:])))
