"""Redirects, logins, proxies and retries."""

import email.utils
import time

import pytest
import trustme

from enginekiln.fetch import urls
from enginekiln.fetch.transport import TransferError, Transport

OK = (200, {}, b"0123456789")
LOGIN = "Basic bWU6c0Bj"  # me:s@c


def moved(target, status=302, **headers):
    return status, {"Location": target, **headers}, b""


def with_login(url):
    return url.replace("://", "://me:s%40c@")


def sent(server, header="Authorization"):
    return [headers[header] for _, headers in server.seen]


@pytest.fixture
def get(tmp_path):
    def download(url, proxies=None, **settings):
        Transport(proxies or {}, **{"retries": 0} | settings).download(url, tmp_path / "got", "x")
        return (tmp_path / "got").read_bytes()

    return download


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_login_follows_redirects_on_its_server_and_no_further(site, get, status):
    other = site({"/c%20d": OK})
    own = site({"/a": moved("b", status), "/b": moved(f"{other.url}/c d", status)})
    assert get(with_login(own.url) + "/a") == OK[2]
    assert (sent(own), sent(other)) == ([LOGIN, LOGIN], [None])


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ("https://a.invalid", "https://A.invalid:443", True),
        ("http://a.invalid", "https://a.invalid", True),
        ("https://a.invalid", "http://a.invalid", False),
        ("https://a.invalid:8443", "http://a.invalid:8443", False),
        ("https://a.invalid", "https://a.invalid:8443", False),
        ("https://a.invalid", "https://files.a.invalid", False),
    ],
)
def test_which_addresses_share_a_login(site, first, second, kept):
    assert urls.with_login(second, [with_login(first)]) == (with_login(second) if kept else second)


def test_an_indexs_login_serves_its_files_and_wins_over_netrc(site, get, tmp_path):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login other password wrong\n")
    server = site({"/a": moved("/b"), "/b": OK})
    get(server.url + "/a", logins=(with_login(server.url) + "/simple",))
    assert sent(server) == [LOGIN, LOGIN]


def test_a_token_as_the_user_name_is_sent(site, get):
    server = site({"/": OK})
    get(server.url.replace("://", "://token@"))
    assert sent(server) == ["Basic dG9rZW46"]  # token:


def test_a_failure_shows_neither_a_login_nor_a_query(site, get, pauses):
    server = site({"/?token=abc": (503, {}, b"")})
    closed = site()
    closed.shutdown()
    closed.server_close()
    for url, cause in ((server.url, "503"), (closed.url, "refused")):
        with pytest.raises(TransferError, match=cause) as error:
            get(with_login(url) + "/?token=abc", retries=1)
        assert "abc" not in str(error.value)
        assert "me:" not in str(error.value)


def test_of_two_indexes_on_one_server_the_nearer_gives_its_login(site):
    known = ["https://x:y@a.invalid/other/simple", with_login("https://a.invalid/mine/simple")]
    file = "https://a.invalid/mine/files/x.whl"
    assert urls.with_login(file, known) == with_login(file)


def test_netrc_applies_after_a_redirect_unless_it_leaves_https(site, get, tmp_path):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login me password s@c\n")
    (tmp_path / ".netrc").chmod(0o644)
    last = site({"/": OK})
    plain, secure = (site({"/": moved(last.url)}, authority) for authority in (None, trustme.CA()))
    get(plain.url)
    get(secure.url, unverified_hosts=("*",))
    assert (sent(secure), sent(last)) == ([LOGIN], [LOGIN, None])


def test_a_trusted_hosts_redirect_does_not_make_the_next_one_trusted(site, get):
    last = site({"/": OK}, trustme.CA())
    first = site({"/": moved(last.url)}, trustme.CA())
    with pytest.raises(TransferError, match="name your CA"):
        get(first.url, unverified_hosts=(first.host,))
    assert get(first.url, unverified_hosts=(first.host, last.host)) == OK[2]


def test_a_cookie_survives_a_redirect(site, get):
    server = site({"/a": moved("/b", **{"Set-Cookie": "ticket=1"}), "/b": OK})
    get(server.url + "/a")
    assert sent(server, "Cookie") == [None, "ticket=1"]


def test_redirects_in_a_circle_or_to_a_local_file_are_refused(site, get, tmp_path):
    (tmp_path / "local").touch()
    server = site({"/circle": moved("/circle"), "/local": moved((tmp_path / "local").as_uri())})
    for path, cause in (("/circle", "30 redirects"), ("/local", "No connection adapters")):
        with pytest.raises(TransferError, match=cause):
            get(server.url + path, retries=3)
    assert len(server.seen) == 32


def test_a_proxy_tunnels_with_its_own_login_and_never_sees_the_servers(site, get):
    server, proxy = site({"/": OK}, trustme.CA()), site()
    proxy.tunnel = server.server_address
    address = server.url.replace("://", "://a:b@")
    assert get(address, {"https": with_login(proxy.url)}, unverified_hosts=("*",)) == OK[2]
    assert (sent(proxy, "Proxy-Authorization"), sent(proxy)) == ([LOGIN], [None])
    assert (sent(server, "Proxy-Authorization"), sent(server)) == ([None], ["Basic YTpi"])
    assert sent(server, "Host") == [server.host]


@pytest.mark.parametrize(
    ("variables", "configured", "expected"),
    [
        ({"ALL_PROXY": "{p}"}, None, "p"),
        ({"all_proxy": "socks5://{p}"}, None, "direct"),
        ({"http_proxy": "{p}", "all_proxy": "{q}"}, None, "p"),
        ({"http_proxy": "{p}", "no_proxy": "x, 127.0.0.1"}, None, "direct"),
        ({"http_proxy": "{p}", "no_proxy": "x, 127.0.0.0/24"}, None, "direct"),
        ({"http_proxy": "{p}", "no_proxy": "127.0.1.0/30"}, None, "p"),
        ({"http_proxy": "{p}", "no_proxy": "*"}, "http://{q}", "q"),
        ({"http_proxy": "{p}"}, "", "direct"),
    ],
)
def test_which_proxy_serves_a_host(site, get, monkeypatch, variables, configured, expected):
    server = site({"/": (200, {}, b"direct")})
    hosts = {name: site({f"{server.url}/": (200, {}, name.encode())}).host for name in "pq"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(**hosts))
    proxies = {} if configured is None else {"http": configured.format(**hosts)}
    assert get(server.url, proxies) == expected.encode()


def test_retry_after_is_obeyed_within_reason(site, get, pauses, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    asked = ["7", email.utils.formatdate(1e9 + 30, usegmt=True), "86400", "soon"]
    server = site({"/": [*((429, {"Retry-After": value}, b"") for value in asked), OK]})
    assert get(server.url, retries=4) == OK[2]
    assert pauses == [7, 30, 120, 2]


@pytest.mark.parametrize(
    "answers",
    [
        [(206, {"Content-Range": "bytes 4-9/10"}, b"456789")],
        [(206, {"Content-Range": "bytes 2-9/10"}, b"23456789")],
        [(206, {"Content-Range": "bytes 6-9/10"}, b"6789"), OK],
        [(416, {}, b""), OK],
        [OK],
    ],
)
def test_a_resumed_download_is_whole_whatever_part_the_server_sends(site, get, pauses, answers):
    server = site({"/": [(200, {"Content-Length": 10, "ETag": '"v1"'}, b"0123"), *answers]})
    assert get(server.url, retries=2) == OK[2]
    assert sent(server, "Range") == [None, "bytes=4-", None][: len(answers) + 1]
    assert sent(server, "If-Range")[1] == '"v1"'


def test_a_file_is_not_decoded(site, get):
    server = site({"/": (200, {"Content-Encoding": "gzip"}, OK[2])})
    assert (get(server.url), sent(server, "Accept-Encoding")) == (OK[2], ["identity"])
