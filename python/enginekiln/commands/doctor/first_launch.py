"""The CUDA kernels that a launch with default settings must compile."""

import re
from collections.abc import Iterator, Mapping

from enginekiln.commands.doctor.environment import Environment, Installed, text_of
from enginekiln.commands.doctor.flashinfer_parts import FLASHINFER, Parts
from enginekiln.gpu.arch import Arch

_HOPPER, _DATACENTER_BLACKWELL = 9, 10
_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"


def _samples_with_flashinfer(vllm: Installed, variables: Mapping[str, str]) -> bool:
    if _SAMPLER in variables:
        return variables[_SAMPLER].strip() != "0"
    # Older releases do so only on request.
    return not re.search(rf"{_SAMPLER}:.*= (None|False)$", text_of(vllm.folder / "envs.py"), re.M)


def needed_compiles(
    environment: Environment, archs: list[Arch], variables: Mapping[str, str]
) -> list[str]:
    needs = [need for arch in archs for need in _needed_on(environment, arch, variables)]
    return list(dict.fromkeys(needs if archs else _needed_on(environment, None, variables)))


def _needed_on(
    environment: Environment, arch: Arch | None, variables: Mapping[str, str]
) -> Iterator[str]:
    """Without `arch`, those that every GPU needs."""
    vllm, sglang = environment.packages.get("vllm"), environment.packages.get("sglang")
    if sglang and "sglang-prebuilt" not in environment.packages:
        yield "SGLang's own kernels"
    if FLASHINFER not in environment.packages:
        return
    parts = Parts(environment, variables)
    samples = sglang or not vllm or _samples_with_flashinfer(vllm, variables)
    if samples and not parts.has_prebuilt("sampling", arch):
        yield "FlashInfer's sampling"
    if arch and arch.major == _DATACENTER_BLACKWELL:
        if vllm or sglang:
            yield f"the default attention of {arch}"
    elif arch and arch.major != _HOPPER and sglang:
        phases = ("batch_prefill*", "batch_decode*")
        if not all(parts.has_prebuilt(phase, arch) for phase in phases):
            yield "FlashInfer's attention"
