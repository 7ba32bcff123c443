"""What FlashInfer will make of the kernel packages that are installed beside it."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from enginekiln.doctor.environment import Environment, Installed, text_of
from enginekiln.doctor.finding import Finding
from enginekiln.engines import flashinfer
from enginekiln.gpu.arch import Arch
from enginekiln.gpu.nvidia import fatbin

FLASHINFER = flashinfer.NAME
_CUBIN, _JIT_CACHE = "flashinfer-cubin", "flashinfer-jit-cache"
_PROVIDER = re.compile(rf"{_JIT_CACHE}-sm(\d{{2,3}}[af]?)")
_HIDES_JIT_CACHE = re.compile(r"^isolate\w*\('(?!stock').*True\)$", re.M)


class _Rules(NamedTuple):
    """Those of `jit/env.py`. The defaults are the strictest that a release has had."""

    compared: tuple[str, ...] = (_CUBIN, _JIT_CACHE)
    ignored: tuple[str, ...] = ()  # Of another version, these are left unused and stop nothing.
    can_be_disabled: bool = True
    folder_overrides_cubins: bool = False
    accepts_any_suffix: bool = False  # So that 0.6.1 takes the jit-cache of 0.6.18.
    has_providers: bool = False  # The jit-cache is a shell, with one package for each GPU.

    @classmethod
    def of(cls, flashinfer: Installed) -> "_Rules":
        """From the source, since they change between post-releases and a patch can change them."""
        if not (source := text_of(flashinfer.folder / "jit/env.py")):
            return cls()
        parts = (_CUBIN, _JIT_CACHE)
        return cls(
            tuple(part for part in parts if f"{part} version (" in source),
            tuple(part for part in parts if f"Ignoring incompatible {part}" in source),
            "FLASHINFER_DISABLE_VERSION_CHECK" in source,
            f"overrides the installed {_CUBIN}" in source,
            ".startswith(flashinfer_version)" in source,
            "get_jit_cache_providers" in source,
        )


def _own_version(part: Installed) -> str:
    """The one that FlashInfer compares. Our local version is in the dist-info alone."""
    source = text_of(part.folder / "_build_meta.py")
    if match := re.search(r"^__version__ *= *['\"](.+?)['\"]", source, re.M):
        return match[1]
    return part.version.partition("+")[0] if part.name == FLASHINFER else part.version


class Parts:
    def __init__(self, environment: Environment, variables: Mapping[str, str]) -> None:
        self._packages, self._variables = environment.packages, variables
        self._flashinfer = environment.packages[FLASHINFER]
        self._rules, self._version = _Rules.of(self._flashinfer), _own_version(self._flashinfer)
        isolation = text_of(self._flashinfer.folder / "_enginekiln_jit.py")
        self._cache = None if _HIDES_JIT_CACHE.search(isolation) else self._packages.get(_JIT_CACHE)
        disabled = variables.get("FLASHINFER_DISABLE_VERSION_CHECK")
        self._unchecked = bool(disabled) and self._rules.can_be_disabled

    def findings(self) -> Iterator[Finding]:
        cubin = self._packages.get(_CUBIN)
        overridden = self._rules.folder_overrides_cubins and self._variables.get(
            "FLASHINFER_CUBIN_DIR"
        )
        if cubin and not overridden and not self._fits(cubin):
            yield self._mismatch(cubin, self._flashinfer, _CUBIN in self._rules.ignored)
        if self._cache and not self._fits(self._cache):
            yield self._mismatch(self._cache, self._flashinfer, _JIT_CACHE in self._rules.ignored)
        elif self._cache:
            for provider in self._providers().values():
                if provider.version != self._cache.version:
                    yield self._mismatch(provider, self._cache, ignored=True)

    def has_prebuilt(self, pattern: str, arch: Arch | None) -> bool:
        """Whether FlashInfer will find a module with such a name, and not compile it."""
        cache = self._cache
        if cache and (self._unchecked or self._fits(cache)):
            if not self._rules.has_providers:
                return True
            targets = [
                target
                for target, provider in self._providers().items()
                if self._unchecked or provider.version == cache.version
            ]
            if fatbin.chosen_target(targets, arch) if arch else targets:
                return True
        return any(self._flashinfer.folder.glob(f"data/aot/{pattern}/{pattern}.so"))

    def _providers(self) -> dict[str, Installed]:
        """By nvcc's name for their target."""
        matches = map(_PROVIDER.fullmatch, self._packages if self._rules.has_providers else ())
        return {f"sm_{match[1]}": self._packages[match[0]] for match in matches if match}

    def _fits(self, part: Installed) -> bool:
        version = _own_version(part)
        if part.name not in self._rules.compared or self._version in (version, "0.0.0+unknown"):
            return True
        joint = "" if self._rules.accepts_any_suffix else "+"
        return part.name == _JIT_CACHE and version.startswith(self._version + joint)

    def _mismatch(self, part: Installed, leader: Installed, ignored: bool) -> Finding:
        if self._unchecked:
            level, result = (
                "warning",
                "and FLASHINFER_DISABLE_VERSION_CHECK makes FlashInfer use it",
            )
        elif ignored:
            level, result = "warning", "so FlashInfer will download or compile those kernels"
        else:
            level, result = "error", "so FlashInfer will not import"
        wanted = _own_version(leader)
        problem = (
            f"{part.name} {_own_version(part)} does not match {leader.name} {wanted}, {result}"
        )
        fix = f"install {part.name} {wanted}, or pip uninstall {part.name}"
        return Finding(level, "flashinfer", problem, fix)


def check_parts(environment: Environment, variables: Mapping[str, str]) -> Iterator[Finding]:
    if FLASHINFER in environment.packages:
        yield from Parts(environment, variables).findings()
