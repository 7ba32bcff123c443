"""The steps that put a recipe's kernel caches into its bundles and images."""

from enginekiln.gpu.arch import Archs
from enginekiln.lanes.recipe import Recipe
from enginekiln.lanes.recordings import gpu_label, read_kernel_cache, recordings_for
from enginekiln.pipeline.step import Data, Output, Step


def kernel_cache_wheels(recipe: Recipe, cpu: str, archs: Archs) -> list[Output]:
    """Return a wheel for each kind of GPU that the recipe was warmed on."""
    wheels = []
    for each in recordings_for(recipe, cpu, archs):
        # pip replaces the wheel of another recipe or recording for this GPU, as the names agree.
        package = f"enginekiln_kernel_cache_{(label := gpu_label(each.gpu))}"
        file = f"{package}-1+h{each.sha256[:12]}-py3-none-any.whl"
        step = Step(
            f"{package}.wheel",
            "prebuilt.packing.pack_kernel_cache",
            {"cache": Data(f"{label}.zip", read_kernel_cache(recipe, each)), "file": file},
            f"Packing the kernel cache for the {each.gpu}",
            [file],
            arch=each.arch,
        )
        wheels.append(step.output)
    return wheels
