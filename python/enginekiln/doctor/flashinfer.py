"""Predicts what the installed FlashInfer will do with nvcc and with its packages of kernels.

FlashInfer takes prebuilt kernels from `flashinfer-cubin` and `flashinfer-jit-cache`, but only if
their versions match its own. Its rules for that change between post-releases, and a patch can
change them too, so they are read from its installed sources.
"""

import os
import re
from collections.abc import Iterator

from enginekiln.doctor.environment import CudaVersion, Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.engines.flashinfer import NAME
from enginekiln.gpu.arch import Arch
from enginekiln.gpu.nvidia import fatbin

NVCC_VARIABLE = "FLASHINFER_NVCC"
ARCH_VARIABLE = "FLASHINFER_CUDA_ARCH_LIST"  # If set, FlashInfer asks neither the GPU nor nvcc.
_SKIP_VARIABLE = "FLASHINFER_DISABLE_VERSION_CHECK"
_CUBIN, _JIT_CACHE = "flashinfer-cubin", "flashinfer-jit-cache"
_PROVIDER = re.compile(rf"{_JIT_CACHE}-sm(\d{{2,3}}[af]?)")
# Our wheel hides the jit-cache when a patch changes what FlashInfer's kernels compile to.
_HIDES_JIT_CACHE = re.compile(r"^isolate\w*\('(?!stock').*True\)$", re.M)
# If `jit/env.py` cannot be read, assume the strictest rules that any release has had.
_STRICTEST_RULES = f"{_CUBIN} version ( {_JIT_CACHE} version ( {_SKIP_VARIABLE}"


def nvcc_override(environment: Environment) -> list[str]:
    """Return the command in FLASHINFER_NVCC, unless another engine compiles and would ignore it."""
    return os.environ.get(NVCC_VARIABLE, "").split() if environment.compiling == {NAME} else []


def oldest_nvcc(environment: Environment, arch: Arch) -> CudaVersion | None:
    """Return the oldest nvcc that FlashInfer accepts on a GPU, even with nothing to compile."""
    package = environment.packages.get(NAME)
    source = package.read_text("compilation_context.py") if package else ""
    message = rf"SM {arch.major}(?:\.x|\.?{arch.minor}\+?) requires CUDA >= "
    return CudaVersion.after(message, source)


def check_kernel_packages(environment: Environment) -> Iterator[Finding]:
    """Report the packages of kernels whose version does not match FlashInfer's."""
    if NAME in environment.packages:
        yield from _KernelPackages(environment).findings()


def has_prebuilt(environment: Environment, pattern: str, arch: Arch | None) -> bool:
    """Say whether FlashInfer will find a prebuilt module whose name matches `pattern`."""
    own_modules = environment.packages[NAME].folder.glob(f"data/aot/{pattern}/{pattern}.so")
    return _KernelPackages(environment).jit_cache_serves(arch) or any(own_modules)


def _compared_version(package: Installed) -> str:
    """Return the version that FlashInfer compares. Our local suffix is in the dist-info alone."""
    source = package.read_text("_build_meta.py")
    if match := re.search(r"^__version__ *= *['\"](.+?)['\"]", source, re.M):
        return match[1]
    return package.version.partition("+")[0] if package.name == NAME else package.version


class _KernelPackages:
    def __init__(self, environment: Environment) -> None:
        self._packages, self._flashinfer = environment.packages, environment.packages[NAME]
        self._rules = self._flashinfer.read_text("jit/env.py") or _STRICTEST_RULES
        is_hidden = _HIDES_JIT_CACHE.search(self._flashinfer.read_text("_enginekiln_jit.py"))
        self._cache = None if is_hidden else self._packages.get(_JIT_CACHE)
        self._unchecked = bool(os.environ.get(_SKIP_VARIABLE)) and _SKIP_VARIABLE in self._rules
        # In later releases the jit-cache is empty, and one "provider" package serves each GPU.
        self._uses_providers = "get_jit_cache_providers" in self._rules
        matches = map(_PROVIDER.fullmatch, self._packages if self._uses_providers else ())
        self._providers = {f"sm_{m[1]}": self._packages[m[0]] for m in matches if m}

    def findings(self) -> Iterator[Finding]:
        can_override = f"overrides the installed {_CUBIN}" in self._rules
        is_overridden = can_override and os.environ.get("FLASHINFER_CUBIN_DIR")
        for package in (None if is_overridden else self._packages.get(_CUBIN), self._cache):
            if package and not self._matches(package):
                is_ignored = f"Ignoring incompatible {package.name}" in self._rules
                yield self._mismatch(package, self._flashinfer, is_ignored)
        if self._cache and self._matches(self._cache):
            for provider in self._providers.values():
                if provider.version != self._cache.version:
                    yield self._mismatch(provider, self._cache, is_ignored=True)

    def jit_cache_serves(self, arch: Arch | None) -> bool:
        """Say whether FlashInfer will load kernels from the jit-cache on this GPU, or on any."""
        if not (self._cache and (self._unchecked or self._matches(self._cache))):
            return False
        version = self._cache.version
        targets = [t for t, p in self._providers.items() if self._unchecked or p.version == version]
        has_provider = fatbin.chosen_target(targets, arch) if arch else targets
        return not self._uses_providers or bool(has_provider)

    def _matches(self, package: Installed) -> bool:
        """Say whether a package passes FlashInfer's check of its version."""
        wanted, found = _compared_version(self._flashinfer), _compared_version(package)
        if f"{package.name} version (" not in self._rules or wanted in (found, "0.0.0+unknown"):
            return True
        # Some releases compare only a prefix, so that 0.6.1 accepts the jit-cache of 0.6.18.
        separator = "" if ".startswith(flashinfer_version)" in self._rules else "+"
        return package.name == _JIT_CACHE and found.startswith(wanted + separator)

    def _mismatch(self, package: Installed, reference: Installed, is_ignored: bool) -> Finding:
        if self._unchecked:
            level, result = "warning", f"and {_SKIP_VARIABLE} makes FlashInfer use it"
        elif is_ignored:
            level, result = "warning", "so FlashInfer will download or compile those kernels"
        else:
            level, result = "error", "so FlashInfer will not import"
        wanted, found = _compared_version(reference), _compared_version(package)
        problem = f"{package.name} {found} does not match {reference.name} {wanted}, {result}"
        fix = f"install {package.name} {wanted}, or pip uninstall {package.name}"
        return Finding(level, "flashinfer", problem, fix)
