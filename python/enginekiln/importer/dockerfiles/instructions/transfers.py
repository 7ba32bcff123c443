"""Parses COPY, ADD and `RUN --mount`, and lists the files that each brings into the image."""

import posixpath
import re
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from e2b_dockerfile_utils import parse_heredoc

from enginekiln.base.errors import InputError
from enginekiln.base.size import format_size
from enginekiln.base.text import encode
from enginekiln.importer.dockerfiles.chroot import Chroot, Item, joined, matcher
from enginekiln.importer.dockerfiles.parsing import Instruction, Variables, body
from enginekiln.importer.scripts.sandbox import LARGEST_FILE

_KNOWN_FLAGS = {"from", "chmod", "chown", "link", "parents", "exclude"}
_KNOWN_FLAGS |= {"checksum", "keep-git-dir", "unpack"}  # Of ADD alone.
_MAX_BYTES = 4 << 30


class MissingError(Exception):
    """A path to copy does not exist. The message is that path."""


class Copy(NamedTuple):
    """A parsed COPY or ADD."""

    origin: str  # The stage or image of --from. Empty for the build context.
    paths: list[str]  # The files, folders and patterns to copy.
    texts: dict[str, str]  # The heredocs, by name.
    addresses: list[str]  # The URLs of an ADD.
    destination: str
    is_into_folder: bool
    flags: dict[str, list[str]]
    unpacks: bool

    @property
    def mode(self) -> int | None:
        """The permissions that --chmod gives each file, or None to keep the file's own."""
        text = self.flags.get("chmod", [""])[-1]
        if not text or re.fullmatch("[0-7]{1,4}", text):
            return int(text, 8) if text else None
        if re.search(r"(^|,)([ug]*[ua][ugo]*)?[+=][rwst]*x", text):
            return 0o755
        if re.fullmatch(r"([ugoa]*\+[rwX]+,?)+", text):
            return None
        raise InputError(f"--chmod={text} is not understood. Write it in digits.")


def read_copy(step: Instruction, variables: Variables, folder: str) -> Copy:
    """Parse a COPY or an ADD. `folder` is the working folder."""
    flags: dict[str, list[str]] = {}
    for name, _, value in (flag[2:].partition("=") for flag in step.flags):
        if name not in _KNOWN_FLAGS:
            raise InputError(f"{step.name} has no option --{name}. Remove it.")
        flags.setdefault(name, []).append(variables.expand(value))
    if len(step.args) < 2:
        raise InputError(f"{step.name} takes a source and a destination. Add one.")
    *words, last = step.args
    named = [variables.expand(w) for w in words if not (step.heredocs and parse_heredoc(w))]
    is_add, destination = step.name == "ADD", variables.expand(last)
    addresses = [word for word in named if is_add and re.match(r"\w+://|git@", word)]
    texts = {text.name: body(text) for text in step.heredocs}
    texts |= {t.name: variables.expand(body(t), raw_quotes=True) for t in step.heredocs if t.expand}
    return Copy(
        origin=flags.get("from", [""])[-1],
        paths=[word for word in named if word not in addresses],
        texts=texts,
        addresses=addresses,
        destination=joined(folder, destination),
        is_into_folder=posixpath.basename(destination) in ("", ".", ".."),
        flags=flags,
        unpacks=is_add and "false" not in flags.get("unpack", ()),
    )


def items_of(copy: Copy, copied_from: Chroot, image: Chroot, scratch: Path) -> list[Item]:
    """List what a COPY or an ADD takes from `copied_from`, each with its path in the image."""
    found = [(word, path) for word in copy.paths for path in _present(copied_from, word)]
    excluded = matcher(copy.flags.get("exclude", []), "--exclude")
    is_folder = copy.is_into_folder or image.at(copy.destination).is_dir()
    is_folder |= len(found) + len(copy.texts) > 1

    def place(name: str) -> str:
        return joined(copy.destination, name) if is_folder else copy.destination

    items = []
    for word, path in found:
        chroot, top, name, start = copied_from, path, posixpath.basename(path), copy.destination
        real = copied_from.at(path)
        if copy.unpacks and real.is_file() and tarfile.is_tarfile(real):
            chroot, top = _unpacked(real, scratch), "/"
        elif copy.flags.get("parents", ["false"])[-1] != "false":
            pivot = joined("/", word.rpartition("/./")[0])
            start = joined(start, posixpath.relpath(path, pivot))
        elif not real.is_dir():
            start = place(name)
        for item in chroot.walk(top):
            if (item.is_folder and not item.path) or not excluded.matches(item.path or name):
                items.append(Item(joined(start, item.path), item.real))
    for name, text in copy.texts.items():
        real = Path(tempfile.mkdtemp(dir=scratch), "text")
        real.write_bytes(encode(text))
        real.chmod(0o644)
        items.append(Item(place(name), real))
    return _bounded(items)


def _present(copied_from: Chroot, word: str) -> list[str]:
    """Expand one word. A pattern may match nothing, but a plain path must exist."""
    found = copied_from.matches(word)
    if not found and not re.search(r"[*?[]", word):
        raise MissingError(word)
    return found


def _unpacked(archive: Path, scratch: Path) -> Chroot:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        with tarfile.open(archive) as opened:
            opened.extractall(folder, filter="data")
    except (tarfile.TarError, EOFError) as error:
        raise InputError(f"cannot unpack {archive.name}: {error}. Pack it anew.") from None
    return Chroot(folder)


def is_huge(item: Item) -> bool:
    """Say whether a file is too large for any patch step to read, as a model's weights are."""
    return item.real.lstat().st_size > LARGEST_FILE


def _bounded(items: list[Item]) -> list[Item]:
    """Return the items, or refuse them if they would fill the disk."""
    if sum(item.real.lstat().st_size for item in items if not is_huge(item)) > _MAX_BYTES:
        limit = format_size(_MAX_BYTES)
        raise InputError(f"it takes over {limit}. List what it does not need in .dockerignore.")
    return items


def read_mounts(step: Instruction, variables: Variables) -> Iterator[dict[str, str]]:
    """Parse each --mount into its fields, which always include `type` and `target`."""
    aliases = {"src": "source", "dst": "target", "destination": "target"}
    for flag in (flag for flag in step.flags if flag.startswith("--mount=")):
        pairs = (field.partition("=") for field in flag.removeprefix("--mount=").split(","))
        fields = {aliases.get(key, key): variables.expand(value) for key, _, value in pairs}
        fields.setdefault("type", "bind")
        if fields["type"] not in ("secret", "ssh"):
            if fields["type"] not in ("bind", "cache", "tmpfs") or not fields.get("target"):
                raise InputError(f"{flag} needs a known type and a target. Correct it.")
            yield fields


def snapshot(copied_from: Chroot, path: str, scratch: Path) -> Path:
    """Copy a path for a bind mount, so that the step cannot write to the original."""
    copy = Chroot(Path(tempfile.mkdtemp(dir=scratch)))
    items = [item for found in _present(copied_from, path) for item in copied_from.walk(found)]
    for item in _bounded(items):
        if not is_huge(item):
            copy.put(item._replace(path=joined("/mounted", item.path)))
    return copy.real("/mounted")
