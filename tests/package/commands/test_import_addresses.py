"""Tests the import of pull requests, commits and diffs by URL, from a server on loopback."""

import base64

import pytest
from support import toy

from enginekiln.fetch.pip_client import _ask_pip

PATCHED = {"vllm/engine.py": toy.ENGINE.replace("return 5", "return 55")}
DIFF = (200, {}, toy.engine_diff("return 5", "return 55").encode())
COMMIT = "0123456789abcdef0123"
PULL, MERGE = "/org/engine/pull/12", "/group/sub/engine/-/merge_requests/12"


@pytest.fixture(autouse=True, scope="module")
def own_pip_settings():
    _ask_pip.cache_clear()
    yield
    _ask_pip.cache_clear()


@pytest.mark.parametrize(
    ("given", "served", "name"),
    [
        (PULL, f"{PULL}.diff", "pr-12"),
        (f"{PULL}/files/?w=1#diff-0a", f"{PULL}.diff", "pr-12"),
        (f"{PULL}/commits", f"{PULL}.diff", "pr-12"),
        (f"{PULL}#issuecomment-3", f"{PULL}.diff", "pr-12"),
        (f"{PULL}.patch", f"{PULL}.patch", "pr-12"),
        (f"{MERGE}/diffs", f"{MERGE}.diff", "pr-12"),
        (f"{PULL}/commits/{COMMIT}", f"/org/engine/commit/{COMMIT}.patch", "commit-0123456789"),
        (
            f"{MERGE}/diffs?commit_id={COMMIT}",
            f"/group/sub/engine/-/commit/{COMMIT}.patch",
            "commit-0123456789",
        ),
        (f"/o/e/commit/{COMMIT}?diff=split", f"/o/e/commit/{COMMIT}.patch", "commit-0123456789"),
        ("/o/e/blob/main/fixes/a.patch#L3", "/o/e/raw/main/fixes/a.patch", "a"),
        ("/files/keep alive.diff?v=2", "/files/keep%20alive.diff?v=2", "keep-alive"),
    ],
)
def test_a_pages_url_downloads_its_diff(importer, site, given, served, name):
    importer.run(site({served: DIFF}).url + given)
    assert (importer.patches / "series").read_text() == f"{name}.patch\n"
    assert importer.changes() == PATCHED


def test_a_login_reaches_its_server_and_nothing_else(importer, site):
    files = site({"/12.diff": DIFF})
    moved = (302, {"Location": f"{files.url}/12.diff"}, b"")
    forge = site({f"{PULL}.diff?token=hunter3": [(503, {}, b""), moved, moved]})
    url = f"http://me:hunter2@{forge.host}{PULL}.diff?token=hunter3"
    said = importer.run(url, "--verbose")
    assert "trying again" in said
    said += importer.run(url, expect=1)
    assert "imported already" in said
    said += importer.run(url.replace("/12.", "/13."), expect=1)
    assert "13.diff: not found" in said
    stored = (importer.patches / "pr-12.patch").read_text()
    assert f"Imported from {forge.url}{PULL}.diff (sha256" in stored
    assert "hunter" not in said + stored
    login = "Basic " + base64.b64encode(b"me:hunter2").decode()
    assert {headers["Authorization"] for _, headers in forge.seen} == {login}
    assert {headers["Authorization"] for _, headers in files.seen} == {None}


@pytest.mark.parametrize(
    "url", ["http://me:hun/ter@{}/a.diff", "http://{}/hunter@x/a.diff", "ftp://me:hunter@{}/a.diff"]
)
def test_a_bad_url_is_neither_requested_nor_quoted(importer, site, url):
    server = site()
    said = importer.run(url.format(server.host), expect=1)
    assert "no HTTP or HTTPS address" in said
    assert "hun" not in said
    assert server.seen == []


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((200, {}, b"\n<!DOCTYPE html>\n<pre>\n" + DIFF[2]), "is a web page"),
        ((200, {}, b"#!/bin/sh\necho 'X = 1' >> vllm/engine.py\n"), "is a script. Save it"),
        ((200, {}, b""), "is empty"),
        ((200, {}, DIFF[2].replace(b"return 5\n", b"return 0\n")), "12.diff does not fit"),
        ((401, {}, b""), "needs a login"),
    ],
)
def test_a_download_that_is_not_a_fitting_diff_is_refused(importer, site, answer, cause):
    assert cause in importer.run(site({f"{PULL}.diff": answer}).url + PULL, expect=1)
