"""Index pages and find-links, and what is kept of an index's answer."""

import gzip
import hashlib
import html
import json
import urllib.parse

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pip._internal.index.collector import IndexContent, parse_links

from enginekiln.base.errors import InputError
from enginekiln.engines import ENGINES
from enginekiln.fetch import pip_client as pip_module
from enginekiln.fetch import store
from enginekiln.fetch.index_page import read_links
from enginekiln.fetch.pip_client import PipClient
from enginekiln.fetch.transport import Page, Transport
from enginekiln.lanes.releases import cached_releases, find_release
from enginekiln.lanes.target import Target

JSON = "application/vnd.pypi.simple.v1+json"
WHEEL, SDIST = "vllm-9.0-cp38-abi3-manylinux_2_28_x86_64.whl", "vllm-9.0.tar.gz"
FILES = st.fixed_dictionaries(
    {
        "url": st.builds(
            "{}{}.whl".format,
            st.sampled_from(["", "../../f/", "/f/", "//b.invalid/", "https://b.invalid/a%2Fb/"]),
            st.lists(st.sampled_from(["a", "+", "%2B", " ", "é", "&", "@", "!", "%20"])).map(
                "".join
            ),
        ),
        "hashes": st.dictionaries(
            st.sampled_from(["sha256", "md5"]), st.just("ab" * 32), max_size=1
        ),
    },
    optional={"yanked": st.just("a <reason>"), "requires-python": st.just(">=3.9")},
)


def as_html(files, base=None):
    text = f'<BASE target="_top"><base href="{base}"><base href="/ignored/">' if base else ""
    for file in files:
        address = file["url"] + "".join(f"#{k}={v}" for k, v in file.get("hashes", {}).items())
        data = {f"data-{key}": file[key] for key in ("yanked", "requires-python") if key in file}
        listed = " ".join(f'{k}="{html.escape(v)}"' for k, v in ({"href": address} | data).items())
        text += f"<a name=top></a><A {listed}>file</A>"
    return text


@given(st.lists(FILES, max_size=3), st.sampled_from([JSON, None, "https://c.invalid/base/"]))
def test_a_page_gives_the_links_that_pip_reads(files, form):
    kind = JSON if form == JSON else "text/html"
    text = json.dumps({"files": files}) if form == JSON else as_html(files, form)
    url = "https://a.invalid/simple/x/"
    pips = parse_links(IndexContent(text.encode(), kind, "utf-8", url, cache_link_parsing=False))
    assert [link[:] for link in read_links(Page(text, url, kind))] == [
        (
            urllib.parse.unquote(link.url_without_fragment.rpartition("/")[2]),
            link.url,
            link.hash if link.hash_name == "sha256" else None,
            link.yanked_reason,
            link.requires_python,
        )
        for link in pips
    ]


def client(*indexes, find_links=()):
    return PipClient(list(indexes), list(find_links), [], Transport({}, retries=2, logins=indexes))


def test_a_relative_base_a_charset_and_gzip_are_followed(site):
    body = gzip.compress(as_html([{"url": "é.whl"}], "../../files/").encode("latin-1"))
    headers = {"Content-Type": "text/html; charset=latin-1", "Content-Encoding": "gzip"}
    server = site({"/simple/x/": (200, headers, body)})
    (link,) = client(f"{server.url}/simple").links("X", [])
    assert link[:2] == ("é.whl", f"{server.url}/files/%C3%A9.whl")


def test_a_bare_data_yanked_withdraws_a_file():
    (link,) = read_links(Page('<a data-yanked href="a.whl">', "https://a.invalid/"))
    assert link.yanked == ""


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"files": [1]}', b'{"files": [{"url": 1}]}'])
def test_a_malformed_page_is_named(site, body):
    server, failures = site({"/x/": (200, {"Content-Type": JSON}, body)}), []
    assert list(client(server.url).links("x", failures)) == []
    assert "malformed" in failures[0]


def test_find_links_takes_folders_pages_and_files(site, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a.whl").touch()
    (tmp_path / "folder/more.html").write_text(as_html([{"url": "../b.whl"}]))
    server = site({"/list": (200, {}, as_html([{"url": "d.whl"}]).encode())})
    places = [(tmp_path / name).as_uri() for name in ("folder", "c.whl")]
    places += [f"{server.url}/list", f"{server.url}/e.whl"]
    found = client(find_links=places).links("x", [])
    assert [link.file for link in found] == [f"{name}.whl" for name in "abcde"]


def test_modules_in_the_working_folder_do_not_affect_reading_pips_settings(
    site, tmp_path, monkeypatch
):
    (tmp_path / "json.py").write_text("raise SystemExit('the wrong json')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_INDEX_URL", "mirror")
    assert pip_module._ask_pip.__wrapped__().indexes == [(tmp_path / "mirror").as_uri()]
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:sec/ret@a.invalid/simple")
    with pytest.raises(InputError, match="bad address") as error:
        pip_module._ask_pip.__wrapped__()
    assert "sec" not in str(error.value)


class Index:
    def __init__(self, server):
        self.server, self.files = server, {}

    def offer(self, name, data=b"first", hashed=True, **fields):
        hashes = {"sha256": hashlib.sha256(data).hexdigest()} if hashed else {}
        self.files[name] = {"url": f"/{name}", "hashes": hashes, **fields}
        page = json.dumps({"files": list(self.files.values())}).encode()
        self.server.routes |= {
            "/vllm/": (200, {"Content-Type": JSON}, page),
            f"/{name}": (200, {}, data),
        }

    def fail(self):
        self.server.routes["/vllm/"] = (503, {}, b"")
        self.server.seen.clear()


@pytest.fixture
def indexes(site, monkeypatch):
    made = [Index(site()), Index(site())]
    monkeypatch.setattr(pip_module, "_ask_pip", lambda: client(*(i.server.url for i in made)))
    monkeypatch.setattr("time.sleep", lambda _: None)
    return made


def release(version="9.0"):
    """As a build gets it: each file's name and bytes."""
    pins = filter(None, find_release("vllm", version, Target()))
    return {pin.file: store.fetch(pin).read_bytes() for pin in pins}


@pytest.mark.parametrize("hashed", [True, False])
def test_the_index_is_asked_each_time_and_its_cached_answer_covers_an_outage(
    indexes, capsys, hashed
):
    first, second = indexes
    first.offer(WHEEL, hashed=hashed)
    assert release() == {WHEEL: b"first"}
    first.offer(WHEEL, b"second", hashed)
    second.offer(SDIST, b"source", hashed)
    whole = {WHEEL: b"second", SDIST: b"source"}
    assert release() == whole
    assert "note" not in capsys.readouterr().err
    for index in (second, first):
        index.fail()
        assert release() == whole
        assert len(index.server.seen) == 1
        assert "its last answer is used" in capsys.readouterr().err


def test_an_index_that_stays_down_does_not_hide_anothers_change(indexes):
    indexes[0].fail()
    indexes[1].offer(WHEEL)
    release()
    indexes[1].offer(SDIST)
    assert list(release()) == [WHEEL, SDIST]


def test_a_release_that_was_removed_is_gone(indexes):
    indexes[0].offer(WHEEL)
    release()
    indexes[0].server.routes.clear()
    with pytest.raises(InputError, match="no configured index"):
        release()


def test_a_damaged_cached_answer_is_fetched_again(indexes, tmp_path):
    indexes[0].offer(WHEEL)
    release()
    (answer,) = tmp_path.glob("cache/releases/*")
    answer.write_text('{"format": 1, "whe')
    assert cached_releases(ENGINES["vllm"]) == []
    assert release() == {WHEEL: b"first"}
    assert len(cached_releases(ENGINES["vllm"])) == 1


def test_the_latest_build_wins_unless_it_was_withdrawn(indexes, capsys):
    builds = [WHEEL, *(WHEEL.replace("9.0", f"9.0-{number}") for number in (2, 10))]
    for name in builds:
        indexes[0].offer(name)
    for name in reversed(builds):
        assert list(release()) == [name]
        assert "warning" not in capsys.readouterr().err
        indexes[0].offer(name, yanked="it crashes")
    assert list(release()) == [builds[-1]]
    assert "withdrawn from the index: it crashes" in capsys.readouterr().err


def test_equal_versions_such_as_9_and_9_0_find_the_same_sdist(indexes):
    indexes[0].offer(WHEEL)
    indexes[0].offer(SDIST)
    spelled = [find_release("vllm", version, Target()) for version in ("9", "9.0.0")]
    assert {(found.wheel.version, found.sdist.file) for found in spelled} == {("9.0", SDIST)}


def test_a_wheel_for_other_pythons_is_refused(indexes):
    indexes[0].offer(WHEEL, **{"requires-python": ">=3.12.3"})
    assert list(release()) == [WHEEL]
    indexes[0].offer(WHEEL, **{"requires-python": "<3.12"})
    with pytest.raises(InputError, match=r"needs Python <3\.12"):
        release()
