"""Lists the CPUs that wheels are built for. Each has one module here."""

from enginekiln.base import plugins
from enginekiln.base.errors import UsageError
from enginekiln.lanes.platforms.platform import Platform

_MODULES = ("x86_64", "aarch64")

PLATFORMS: dict[str, Platform] = plugins.load(__name__, _MODULES, "PLATFORM")


def find_platform(cpu: str) -> Platform:
    if cpu not in PLATFORMS:
        raise UsageError(f"unknown CPU {cpu!r}. Choose one of: {' '.join(PLATFORMS)}")
    return PLATFORMS[cpu]


def installs_on(file: str, cpu: str) -> bool:
    """Say whether a file installs on a CPU, by the tags in its name. An sdist always does."""
    platforms = file.removesuffix(".whl").rpartition("-")[2].split(".")
    fits = (tag == "any" or ("linux" in tag and tag.endswith(f"_{cpu}")) for tag in platforms)
    return not file.endswith(".whl") or any(fits)
