"""Where a script expects the engine, and its own files."""

import re
from collections.abc import Collection
from typing import NamedTuple

from enginekiln.engines.engine import Engine

_ABSOLUTE = re.compile(r"(?<![\w.})\]/~*])(?:-(?=/)|[ab](?=/usr/|/opt/))?((?:/[\w.+@-]+)+)")
_SITES = (
    *(
        f"{prefix}/lib/python3.{minor}/{kind}-packages"
        for minor in range(10, 15)
        for prefix, kind in (("/usr/local", "dist"), ("/usr/local", "site"), ("/opt/venv", "site"))
    ),
)
_TAKES_ARGUMENT = re.compile(r"argv\[1|add_argument\(\s*[\"']\w|\$\{?1\b")
# These belong to the host, or to the sandbox itself.
_RESERVED = re.compile(
    r"/(dev|proc|sys|run/enginekiln|(usr/)?(s?bin|lib|lib64|libexec|share))(/|$)"
)


class Reading(NamedTuple):
    """`/app/vllm` and `VLLM_ROOT` may mean the package or what holds it, so each is tried."""

    means: str  # "package", "site" or "repository".
    tells: bool  # Through variables, and an argument.
    inside: bool = False  # It runs in that folder, not in its own.


def readings(engine: Engine) -> list[Reading]:
    holders = (
        ["site", "repository"]
        if engine.repository_path(f"{engine.package}/").startswith("python/")
        else ["site"]
    )
    told = [Reading(means, tells=True) for means in ("package", *holders)]
    return [Reading("package", tells=False), *told, *(r._replace(inside=True) for r in told)]


def takes_argument(text: str) -> bool:
    return bool(_TAKES_ARGUMENT.search(text))


def variables(text: str, engine: Engine, means: str) -> dict[str, str]:
    """Name to "package", "site" or "repository"."""
    stem = engine.package.upper()
    place = r"(?:ROOT|DIR|PATH|HOME|SRC|PKG|PACKAGE|BASE|LOCATION)"
    own = re.findall(rf"\b(?:[A-Z0-9]+_)*{stem}(?:_(?:{place}|INSTALL|SOURCE))*_{place}\b", text)
    sites = re.findall(r"\b(?:[A-Z0-9]+_)*(?:SITE|DIST)_?(?:PACKAGES|PKGS?)(?:_DIR)?\b", text)
    return dict.fromkeys(own, means) | dict.fromkeys(sites, "site")


def fixed_paths(text: str, engine: Engine, means: str, own: Collection[str]) -> dict[str, str]:
    """Absolute path to "package", "site", "repository" or "script"."""
    package, links = engine.package, dict.fromkeys([*_SITES, *engine.image_paths], "site")
    paths = sorted({path.rstrip(".") for path in _ABSOLUTE.findall(text)}, key=len, reverse=True)
    for path in [*paths, f"/app/{package}"]:
        if site := re.match(rf".*?/(site-packages|dist-packages|python(?=/{package}/|$))", path):
            links[site[0]] = "site"
        elif inner := re.match(rf"(.*/{package})/(?:{package}|csrc)(/|$)", path):
            links[inner[1]] = "site"
        elif name := next(
            (name for name in own if path.endswith(f"/{name}") and f"/{package}/" not in path), None
        ):
            links.setdefault(path.removesuffix(f"/{name}"), "script")
        elif outer := re.match(rf".*?/{package}(?=/|$)", path):
            links.setdefault(outer[0], means)
    # `DIR=/etc/fixes`, and then `$DIR/fix.py`.
    for variable, path in re.findall(
        r"(\w+) *= *(?:Path\()?[\"']?(?:\$\{\w+:-)?(/[\w./+@-]+)", text
    ):
        if any(re.search(rf"{variable}\W{{1,6}}{re.escape(name)}", text) for name in own):
            links.setdefault(path.rstrip("/"), "script")
    usable = {
        p: kind
        for p, kind in links.items()
        if p not in ("", "/tmp") and not _RESERVED.match(p) and ".." not in p
    }
    # A link cannot hold another.
    return {
        p: kind
        for p, kind in usable.items()
        if not any(other.startswith(f"{p}/") for other in usable)
    }
