"""Reads what a lane or a recipe declares for its image: settings, files and system packages.

A lane declares them in `images/LANE.yaml`, and a recipe under its key `image`.
"""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from enginekiln.base import transaction
from enginekiln.base.errors import InputError
from enginekiln.base.private_files import is_secret_setting, secret_flag_in, secret_in_file

if TYPE_CHECKING:
    from enginekiln.base.yaml_file import Value

IMAGES = Path("images")
FOLDER_MODE = 0o755
_NANOSECONDS = {"h": 3600 * 10**9, "m": 60 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
_TIME_PART = r"(\d+(?:\.\d+)?)(h|ms|m|s|us|ns)"
# Compose's names for the times of a health check, and their names in an image's config.
HEALTH_TIMES = {
    "interval": "Interval",
    "timeout": "Timeout",
    "start_period": "StartPeriod",
    "start_interval": "StartInterval",
}
_LEFT_OUT_OF_FOLDERS = ("__pycache__", ".git")


class ImageFile(NamedTuple):
    """A file (with `source`), a symbolic link (with `link`), or else an empty folder."""

    source: Path | bytes | None = None  # A file or a folder in the workspace, or the content.
    mode: int | None = None  # None leaves it to `default_mode`.
    link: str = ""
    owner: tuple[int, int] = (0, 0)


class ImageSettings(NamedTuple):
    """What is declared for an image. An empty field, or None, leaves the image as it is."""

    env: Mapping[str, str] = {}
    files: Mapping[str, ImageFile] = {}  # By absolute paths in the image.
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    workdir: str = ""
    user: str = ""
    labels: Mapping[str, str] = {}
    healthcheck: Mapping[str, Any] = {}  # As `Healthcheck` in an image's config.
    ports: tuple[str, ...] = ()  # Such as `8000/tcp`.
    volumes: tuple[str, ...] = ()
    stop_signal: str = ""
    packages: tuple[str, ...] = ()  # Requirements for conda-forge.

    @classmethod
    def of_lane(cls, root: Path, name: str) -> "ImageSettings":
        """Read the settings of a lane in the workspace `root`. It need not have any."""
        transaction.settle(root / IMAGES)
        if (misnamed := settings_path(root, name).with_suffix(".yml")).exists():
            raise InputError(f"{misnamed} is not read. Rename it to {name}.yaml.")
        if not (path := settings_path(root, name)).exists():
            return cls()
        from enginekiln.base.yaml_file import Value  # noqa: PLC0415 - slow, and most need none

        return cls.from_yaml(Value.read(path), root)

    @classmethod
    def from_yaml(cls, given: "Value", root: Path) -> "ImageSettings":
        """Read and check the settings. The files that they name are not opened yet."""
        readers: dict[str, Any] = {
            "env": variables_in,
            "files": lambda value: _files(value, root),
            "entrypoint": _words,
            "command": _words,
            "workdir": _absolute_path,
            "user": lambda value: _matching(value, r"[\w.-]+(:[\w.-]+)?", "1000:1000"),
            "labels": _labels,
            "healthcheck": _healthcheck,
            "ports": lambda value: tuple(map(_port, value.items())),
            "volumes": lambda value: tuple(map(_absolute_path, value.items())),
            "stop_signal": lambda value: _matching(value, r"[A-Z0-9+-]+", "SIGINT"),
            "packages": lambda value: tuple(map(_requirement, value.items())),
        }
        return cls(**{key: readers[key](value) for key, value in given.mapping(readers).items()})

    def extended(self, more: "ImageSettings") -> "ImageSettings":
        """Add `more` to these settings, as a later part of a Dockerfile would."""
        has_entrypoint = more.entrypoint is not None
        return ImageSettings(
            env={**self.env, **{n: expanded(n, v, self.env.get(n)) for n, v in more.env.items()}},
            files={**self.files, **more.files},
            entrypoint=more.entrypoint if has_entrypoint else self.entrypoint,
            command=more.command if has_entrypoint or more.command is not None else self.command,
            workdir=more.workdir or self.workdir,
            user=more.user or self.user,
            labels={**self.labels, **more.labels},
            healthcheck=more.healthcheck or self.healthcheck,
            ports=tuple(dict.fromkeys((*self.ports, *more.ports))),
            volumes=tuple(dict.fromkeys((*self.volumes, *more.volumes))),
            stop_signal=more.stop_signal or self.stop_signal,
            packages=tuple(dict.fromkeys((*self.packages, *more.packages))),
        )

    def loaded_files(self) -> dict[str, ImageFile]:
        """Return each file with its bytes and its mode, folders' files too. Refuse a secret."""
        found = dict(each for path, file in self.files.items() for each in _loaded(path, file))
        for path, file in found.items():
            if isinstance(file.source, bytes):
                require_no_secret(path, file.source)
            for parent in map(str, Path(path).parents):
                if (above := found.get(parent)) and (above.link or above.source is not None):
                    raise InputError(
                        f"the image's {parent} is no folder, so it cannot hold {path}."
                    )
        return found


def settings_path(root: Path, lane: str) -> Path:
    return root / IMAGES / f"{lane}.yaml"


def expanded(name: str, value: str, earlier: str | None) -> str:
    """Put a variable's earlier value where the new one names it, as in `PATH: /x:$PATH`."""
    own = rf"\$(?:{name}\b|\{{{name}\}})"
    if earlier == "":  # An empty entry in a search path would stand for the working folder.
        return re.sub(rf":{own}|{own}:?", "", value)
    return value if earlier is None else re.sub(own, lambda _: earlier, value)


def default_mode(content: bytes) -> int:
    """Make scripts and programs executable. A checkout's own modes vary, so they do not count."""
    return 0o755 if content.startswith((b"#!", b"\x7fELF")) else 0o644


def require_no_secret(path: str, content: bytes) -> None:
    if secret := secret_in_file(path, content):
        raise InputError(
            f"the image's file {path} {secret}, which everyone who has the image could read. "
            "Leave it out, and mount it where you start the container."
        )


def secret_error(value: "Value", name: str) -> InputError:
    return value.error(
        f"{name} is a secret, and these settings are stored in images. Remove it, and set it "
        "where you start the server."
    )


def variables_in(given: "Value") -> dict[str, str]:
    """Read a mapping of variables, and refuse a secret."""
    for name, value in given.mapping().items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
            raise value.error(f"{name!r} cannot name a variable. Write each as `NAME: value`.")
    return _labels(given)


def _labels(given: "Value") -> dict[str, str]:
    for name, value in (found := given.mapping()).items():
        if is_secret_setting(name, value.text()):
            raise secret_error(value, name)
    return {name: value.text() for name, value in found.items()}


def _matching(value: "Value", pattern: str, example: str) -> str:
    if not re.fullmatch(pattern, value.text(), re.A):
        raise value.error(f"{value.name} cannot be {value.text()!r}. Write it like {example}.")
    return value.text()


def _absolute_path(value: "Value") -> str:
    return "/" + posixpath.normpath(_matching(value, r"/.*", "/srv/models")).lstrip("/")


def _requirement(value: "Value") -> str:
    return _matching(value, r"[a-z0-9_][\w.-]*([ =<>!~][\w .*,|=<>!]+)?", "ffmpeg or ffmpeg=7")


def _port(value: "Value") -> str:
    number, _, protocol = _matching(value, r"\d{1,5}(/(tcp|udp|sctp))?", "8000").partition("/")
    if not 0 < int(number) < 1 << 16:
        raise value.error(f"there is no port {number}. Choose one from 1 to 65535.")
    return f"{int(number)}/{protocol or 'tcp'}"


def _words(given: "Value") -> tuple[str, ...]:
    words = tuple(item.text() for item in given.items())
    if secret := secret_flag_in(words):
        raise secret_error(given, secret)
    return words


def _healthcheck(given: "Value") -> dict[str, Any]:
    if not (fields := given.mapping(("test", *HEALTH_TIMES, "retries"))):
        return {}
    test = _words(fields["test"]) if "test" in fields else ()
    if test != ("NONE",) and not (len(test) > 1 and test[0] in ("CMD", "CMD-SHELL")):
        raise fields.get("test", given).error(
            "a health check needs a 'test' like [CMD, curl, -f, URL], [CMD-SHELL, LINE] or [NONE]."
        )
    check: dict[str, Any] = {"Test": list(test)}
    for key in (key for key in HEALTH_TIMES if key in fields):
        parts = re.findall(_TIME_PART, _matching(fields[key], f"({_TIME_PART})+", "30s or 1m30s"))
        check[HEALTH_TIMES[key]] = sum(round(float(n) * _NANOSECONDS[unit]) for n, unit in parts)
    if "retries" in fields:
        check["Retries"] = int(_matching(fields["retries"], r"\d{1,9}", "3"))
    return check


def format_time(nanoseconds: int) -> str:
    """Write a health check's time in the largest unit that holds it exactly."""
    unit = next(unit for unit, size in _NANOSECONDS.items() if nanoseconds % size == 0)
    return f"{nanoseconds // _NANOSECONDS[unit]}{unit}"


def _files(given: "Value", root: Path) -> dict[str, ImageFile]:
    files = {}
    for name, value in given.mapping().items():
        path = "/" + posixpath.normpath(name).lstrip("/")
        if not name.startswith("/") or path == "/" or "/.wh." in path:
            raise value.error(f"{name!r} cannot be a file's path in the image. Write it like /a/b.")
        if path in files:
            raise value.error(f"{path} is given twice. Remove one.")
        files[path] = _file(value, root)
    return files


def _file(given: "Value", root: Path) -> ImageFile:
    is_short = isinstance(given.node.value, str)
    fields = {"from": given} if is_short else given.mapping(("from", "link", "mode", "owner"))
    file = ImageFile()
    if value := fields.get("from"):
        if re.match(r"/|\.\.?(/|$)", source := posixpath.normpath(value.text())):
            raise value.error(
                f"{value.text()!r} is no path inside the workspace. Name a file or a folder from "
                "the top of the workspace, or write {} for an empty folder."
            )
        file = file._replace(source=root / source)
    if value := fields.get("link"):
        if fields.keys() & {"from", "mode"}:
            raise value.error("a link has no 'from' and no 'mode'. Remove that key.")
        file = file._replace(link=_matching(value, r".+", "/usr/bin/env"))
    if value := fields.get("mode"):
        file = file._replace(mode=int(_matching(value, r"0?[0-7]{3,4}", "755"), 8))
    if value := fields.get("owner"):
        user, _, group = _matching(value, r"\d{1,9}(:\d{1,9})?", "1000:1000").partition(":")
        file = file._replace(owner=(int(user), int(group or user)))
    return file


def _loaded(path: str, file: ImageFile) -> Iterator[tuple[str, ImageFile]]:
    source = file.source
    if isinstance(source, Path) and source.is_dir():
        yield path, ImageFile(mode=FOLDER_MODE, owner=file.owner)
        for child in sorted(source.iterdir()):
            if child.is_symlink():  # It may lead out of the workspace, so it stays a link.
                yield f"{path}/{child.name}", ImageFile(None, 0o777, os.readlink(child), file.owner)
            elif child.name not in _LEFT_OUT_OF_FOLDERS:
                yield from _loaded(f"{path}/{child.name}", file._replace(source=child))
        return
    if isinstance(source, Path):
        if not source.is_file():
            raise InputError(
                f"the image's file {path} comes from {source}, and there is no such file. Name it "
                "from the top of the workspace."
            )
        source = source.read_bytes()
    usual = 0o777 if file.link else FOLDER_MODE if source is None else default_mode(source)
    yield path, file._replace(source=source, mode=usual if file.mode is None else file.mode)
