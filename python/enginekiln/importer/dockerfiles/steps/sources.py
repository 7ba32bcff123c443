"""What COPY and ADD put where, and what a RUN mounts."""

import posixpath
import re
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from e2b_dockerfile_utils import parse_heredoc

from enginekiln.base.errors import InputError
from enginekiln.base.text import encode
from enginekiln.importer.dockerfiles.recipe import Instruction, Variables, body
from enginekiln.importer.dockerfiles.volume import Item, Volume, joined, matcher
from enginekiln.importer.scripts.sandbox import LARGEST_FILE

_KNOWN_FLAGS = {
    *("from", "chmod", "chown", "link", "parents", "exclude"),
    *("checksum", "keep-git-dir", "unpack"),
}
_MAX_BYTES = 4 << 30


class MissingError(Exception):
    """A source is not there. It holds that name."""


class Copy(NamedTuple):
    origin: str  # A stage or an image. Empty for the context.
    sources: list[str]
    texts: dict[str, str]  # Its heredocs.
    addresses: list[str]
    destination: str
    is_into_folder: bool
    flags: dict[str, list[str]]
    unpacks: bool

    @property
    def mode(self) -> int | None:
        text = self.flags.get("chmod", [""])[-1]
        if not text or re.fullmatch("[0-7]{1,4}", text):
            return int(text, 8) if text else None
        if re.search(r"(^|,)([ug]*[ua][ugo]*)?[+=][rwst]*x", text):
            return 0o755
        if re.fullmatch(r"([ugoa]*\+[rwX]+,?)+", text):
            return None
        raise InputError(f"--chmod={text} is not understood. Write it in digits.")


def read_copy(step: Instruction, variables: Variables, folder: str) -> Copy:
    flags: dict[str, list[str]] = {}
    for name, _, value in (flag[2:].partition("=") for flag in step.flags):
        if name not in _KNOWN_FLAGS:
            raise InputError(f"{step.name} has no option --{name}. Remove it.")
        flags.setdefault(name, []).append(variables.expand(value))
    if len(step.args) < 2:
        raise InputError(f"{step.name} takes a source and a destination. Add one.")
    *words, last = step.args
    named = [variables.path(w) for w in words if not (step.heredocs and parse_heredoc(w))]
    is_add, destination = step.name == "ADD", variables.path(last)
    addresses = [word for word in named if is_add and re.match(r"\w+://|git@", word)]
    return Copy(
        flags.get("from", [""])[-1],
        [word for word in named if word not in addresses],
        {
            text.name: variables.expand(body(text), keeps_quotes=True)
            if text.expand
            else body(text)
            for text in step.heredocs
        },
        addresses,
        joined(folder, destination),
        posixpath.basename(destination) in ("", ".", ".."),
        flags,
        is_add and "false" not in flags.get("unpack", ()),
    )


def items_of(copy: Copy, source: Volume, image: Volume, scratch: Path) -> list[Item]:
    """By their paths in the image."""
    found = [(word, path) for word in copy.sources for path in _present(source, word)]
    excluded = matcher(copy.flags.get("exclude", []), "--exclude")
    is_folder = copy.is_into_folder or image.at(copy.destination).is_dir()
    is_folder |= len(found) + len(copy.texts) > 1

    def place(name: str) -> str:
        return joined(copy.destination, name) if is_folder else copy.destination

    items = []
    for word, path in found:
        volume, top, name, start = source, path, posixpath.basename(path), copy.destination
        if copy.unpacks and source.at(path).is_file() and tarfile.is_tarfile(source.at(path)):
            volume, top = _unpacked(source.at(path), scratch), "/"
        elif copy.flags.get("parents", ["false"])[-1] != "false":
            pivot = joined("/", word.rpartition("/./")[0])
            start = joined(start, posixpath.relpath(path, pivot))
        elif not source.at(path).is_dir():
            start = place(name)
        for item in volume.walk(top):
            if (item.is_folder and not item.path) or not excluded.matches(item.path or name):
                items.append(Item(joined(start, item.path), item.real))
    for name, text in copy.texts.items():
        real = Path(tempfile.mkdtemp(dir=scratch), "text")
        real.write_bytes(encode(text))
        real.chmod(0o644)
        items.append(Item(place(name), real))
    return _bounded(items)


def _present(source: Volume, word: str) -> list[str]:
    found = source.matches(word)
    if not found and not re.search(r"[*?[]", word):
        raise MissingError(word)
    return found


def _unpacked(archive: Path, scratch: Path) -> Volume:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        with tarfile.open(archive) as opened:
            opened.extractall(folder, filter="data")
    except (tarfile.TarError, EOFError) as error:
        raise InputError(f"cannot unpack {archive.name}: {error}. Pack it anew.") from None
    return Volume(folder)


def is_huge(item: Item) -> bool:
    """Such as a model's weights, which no patch step reads."""
    return item.real.lstat().st_size > LARGEST_FILE


def _bounded(items: list[Item]) -> list[Item]:
    if sum(item.real.lstat().st_size for item in items if not is_huge(item)) > _MAX_BYTES:
        raise InputError(
            f"it takes over {_MAX_BYTES >> 30} GiB. List what it does not need in .dockerignore."
        )
    return items


def read_mounts(step: Instruction, variables: Variables) -> Iterator[dict[str, str]]:
    """Each with its `type`, and with `source` and `target` under those names."""
    aliases = {"src": "source", "dst": "target", "destination": "target"}
    for flag in (flag for flag in step.flags if flag.startswith("--mount=")):
        pairs = (field.partition("=") for field in flag.removeprefix("--mount=").split(","))
        fields = {aliases.get(key, key): variables.path(value) for key, _, value in pairs}
        fields.setdefault("type", "bind")
        if fields["type"] not in ("secret", "ssh"):
            if fields["type"] not in ("bind", "cache", "tmpfs") or not fields.get("target"):
                raise InputError(f"{flag} needs a known type and a target. Correct it.")
            yield fields


def snapshot(source: Volume, path: str, scratch: Path) -> Path:
    """A copy that a step may write to."""
    copy = Volume(Path(tempfile.mkdtemp(dir=scratch)))
    for item in _bounded([item for found in _present(source, path) for item in source.walk(found)]):
        if not is_huge(item):
            copy.put(item._replace(path=joined("/mounted", item.path)))
    return copy.real("/mounted")
