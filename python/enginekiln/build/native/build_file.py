"""A recipe as Bazel targets: one for each source, with only the headers that it includes."""

import re

from enginekiln.build.native.choice import CUTLASS, Extension
from enginekiln.build.native.cmake import Sources
from enginekiln.build.native.includes import Closure, Scanner
from enginekiln.build.native.recipe import Recipe, Unit
from enginekiln.gpu.arch import Arch
from enginekiln.gpu.fatbin import serving_targets

# What nvcc makes of a file that the build gives no architecture.
_DEFAULT_CODE = ["compute_75"]
_GEMM_HEADERS = re.compile(r"cutlass/(gemm|epilogue)/")
# Some of CUTLASS's helpers can fill a tensor at random.
_CURAND_HEADERS = re.compile(r"curand|cutlass/util/(mixed_dtype_utils|reference/device/)")


def _call(rule: str, **attributes: object) -> str:
    return f"{rule}(\n" + "".join(f"    {k} = {v!r},\n" for k, v in attributes.items()) + ")\n"


def _unit_target(
    name: str, unit: Unit, closure: Closure, arch: Arch, root: str, deps: list[str]
) -> str:
    folders = [f"-I{root}/{folder}" for folder in unit.includes if not folder.startswith("/")]
    headers = sorted(closure.files - {unit.source})
    shared = {"name": name, "srcs": [unit.source], "deps": deps, "alwayslink": True}
    if not unit.source.endswith(".cu"):
        # Bazel splits and expands a cc rule's options.
        options = [re.sub(r"([\"'\\ ])", r"\\\1", o).replace("$", "$$") for o in unit.options]
        return _call(
            "cc_library", **shared, textual_hdrs=headers, copts=["-O3", *options, *folders]
        )
    return _call(
        "cuda_library",
        **shared,
        hdrs=headers,
        copts=[*unit.options, *folders],
        gpu_code=serving_targets(unit.gpu_code, arch) or _DEFAULT_CODE,
        memory_gb=12 if any(map(_GEMM_HEADERS.match, closure.outside)) else 4,
        runtime="@enginekiln_cuda//:headers",
    )


def _notice(extension: Extension, arch: Arch) -> str:
    return " ".join(
        f"{extension.name} is compiled {part}: no registry has their sources."
        for part in extension.lacks
        if str(arch) in part.archs
    )


def targets(
    recipe: Recipe, files: Sources, extensions: list[Extension], arch: Arch, root: str, lane: str
) -> tuple[str, set[str]]:
    """BUILD text for the extensions, and the files that it uses."""
    scanner, text, used = Scanner(files), "", set[str]()
    for extension in extensions:
        parts, outside = [], set[str]()
        for unit in recipe.extensions[extension.name]:
            closure = scanner.closure(unit.source, unit.includes)
            used |= closure.files
            outside |= closure.outside
            deps = [f"@{lane}_torch//:headers"]
            if any(map(_CURAND_HEADERS.match, closure.outside)):
                deps.append(f"@{lane}_curand//:headers")
            if closure.needs_cutlass:
                examples = any(folder.startswith("/cutlass/examples") for folder in unit.includes)
                deps.append(f"@{CUTLASS[recipe.cutlass]}//:{'examples' if examples else 'headers'}")
            parts.append(f"{extension.name}/{unit.source.removeprefix('csrc/').replace('/', '.')}")
            text += _unit_target(parts[-1], unit, closure, arch, root, deps)
        text += _call(
            "engine_extension",
            name=extension.name,
            deps=parts,
            uses_torch=any(header.startswith("torch/") for header in outside),
            uses_driver="cuda.h" in outside,
            notice=_notice(extension, arch),
        )
    return text, used
