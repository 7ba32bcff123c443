"""Finds a project's files in the places that pip is configured to look."""

import functools
import json
import os
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.fetch.index_page import ACCEPTED, Link, link_to, read_links
from enginekiln.fetch.pin import canonical_name
from enginekiln.fetch.transport import NotFoundError, TransferError, Transport

# Only pip's own parser merges its files, variables and defaults as pip does. A Python without
# pip usually still has the wheel that it seeds virtual environments from.
_ASK_PIP = """
import sys
sys.path = list(filter(None, sys.path))  # Not the working folder.
import glob, json, sysconfig
sys.path += glob.glob(sysconfig.get_path("stdlib") + "/ensurepip/_bundled/pip-*.whl")
sys.path += glob.glob("/usr/share/python-wheels/pip-*.whl")
from pip._internal.commands import create_command
print(json.dumps(vars(create_command("download").parse_args([])[0]), default=str))
"""
_ASKING = threading.Lock()


class PipClient(NamedTuple):
    indexes: list[str]
    find_links: list[str]
    constraints: list[str]  # The addresses of files.
    transport: Transport

    def including(self, indexes: Iterable[str]) -> "PipClient":
        """These come first."""
        return self._replace(indexes=list(dict.fromkeys([*indexes, *self.indexes])))

    def links(self, project: str, failures: list[str]) -> Iterator[Link]:
        """The project's files, local places first. Unreadable places go to `failures`."""
        pages = [f"{index.rstrip('/')}/{canonical_name(project)}/" for index in self.indexes]
        for place in sorted(dict.fromkeys(self.find_links + pages), key=is_remote):
            try:
                yield from self._links_at(place)
            except NotFoundError:
                continue
            except TransferError as error:
                failures.append(str(error))

    def _links_at(self, url: str) -> Iterator[Link]:
        path = urllib.request.url2pathname(urllib.parse.urlsplit(url).path)
        if not is_remote(url) and os.path.isdir(path):
            for file in sorted(Path(path).iterdir()):
                if file.suffix in (".html", ".htm"):
                    yield from self._links_at(file.as_uri())
                else:
                    yield Link(file.name, file.as_uri())
        elif path.endswith((".whl", ".tar.gz", ".zip")):
            yield link_to(url)
        else:
            yield from read_links(self.transport.page(url, ACCEPTED))


def is_remote(url: str) -> bool:
    return not url.startswith("file:")


def as_url(place: str) -> str:
    if "://" not in place and is_remote(place):
        return Path(os.path.expanduser(place)).resolve().as_uri()
    try:
        _ = urllib.parse.urlsplit(place).port
    except ValueError:
        # Not Python's own words, which may quote a password.
        raise InputError(
            f"pip's settings hold a bad address, which ends in {place.rpartition('@')[2]}. "
            "Correct it, and escape a login's signs, such as / as %2F. See `pip config debug`."
        ) from None
    return place


def pip_client() -> PipClient:
    with _ASKING:  # Parallel downloads ask once.
        return _ask_pip()


@functools.cache
def _ask_pip() -> PipClient:
    result = subprocess.run(
        [sys.executable, "-c", _ASK_PIP], capture_output=True, text=True, check=False
    )
    if "No module named 'pip'" in result.stderr:
        raise InputError(
            f"downloads follow pip's configuration, and {sys.executable} has no pip. "
            "Install it (on Debian and Ubuntu: python3-pip)."
        )
    if result.returncode:
        reason = (result.stderr + result.stdout).strip().rpartition("\n")[2]
        raise InputError(f"pip cannot read its configuration: {reason}\nSee `pip config debug`.")
    options = json.loads(result.stdout.strip().rpartition("\n")[2])
    bundles = (options["cert"], *map(os.environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")))
    named = [] if options["no_index"] else [options["index_url"], *options["extra_index_urls"]]
    indexes, find_links, constraints = (
        list(map(as_url, filter(None, places)))
        for places in (named, options["find_links"], options["constraints"])
    )
    own_proxy = options["proxy"] or options.get("no_proxy_env")
    transport = Transport(
        dict.fromkeys(("http", "https"), options["proxy"] or "") if own_proxy else {},
        ca_bundle=next(filter(None, bundles), None),
        client_certificate=options["client_cert"],
        unverified_hosts=tuple(options["trusted_hosts"]),
        timeout=float(options["timeout"]),
        retries=int(options["retries"]),
        logins=(*indexes, *find_links),
    )
    return PipClient(indexes, find_links, constraints, transport)
