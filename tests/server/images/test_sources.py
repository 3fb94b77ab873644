"""Where an image's file may come from. Every host here is the test's own, on loopback."""

import ssl
import time
from base64 import b64encode, encodebytes, urlsafe_b64encode
from urllib.parse import quote

import pytest
import trustme

from octavo.server.errors import RequestError, SettingsError
from octavo.server.images.sources import ImageFiles
from octavo.server.settings import EngineSettings
from tests.support.image_files import image_host, ok, redirect

NAME = "input[0].content[1]"
FILE = bytes(range(256))
BASE64 = b64encode(FILE).decode()


@pytest.fixture
def host():
    with image_host() as host:
        host.replies["/a.png"] = ok(FILE)
        yield host


def read(url, *allowed, **limits):
    return ImageFiles(EngineSettings(allowed_media_domains=allowed, **limits)).read(url, NAME)


def refusal(url, *allowed, **limits):
    with pytest.raises(RequestError) as raised:
        read(url, *allowed, **limits)
    assert (raised.value.status, raised.value.param) == (400, NAME)
    assert raised.value.message.startswith(f"{NAME}: ")
    return raised.value.message


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f" DATA:text/plain;charset=utf-8;BASE64, {BASE64}\n",
        f"data:;base64,{BASE64.rstrip('=')}",
        f"data:image/png;base64,{encodebytes(FILE).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{urlsafe_b64encode(FILE).decode()}",
        f"data:image/png;base64,{quote(BASE64, safe='')}",
        f"data:image/png,{quote(FILE)}",
        f"data:image/png;base64;charset=utf-8,{BASE64}",
    ],
    ids=range(8),
)
def test_a_data_url_as_people_write_it(url):
    assert read(url) == FILE


def test_a_damaged_data_url():
    assert "comma" in refusal("data:image/png;base64")
    for text in ("AAAAA", BASE64 + BASE64, f"data:image/png;base64,{BASE64}"):
        assert "base64 is damaged" in refusal(f"data:image/png;base64,{text}")
    assert "starts with \"b'AAEC" in refusal(f"data:image/png;base64,{b64encode(FILE)}")  # with no decode()


def test_nothing_is_fetched_unless_its_host_is_listed(host):
    url = f"{host.url}/a.png"
    assert "--allowed-media-domains" in refusal(url)
    for other in ("localhost", "127.0.0.10", "0.0.1", f"127.0.0.1:{host.server_port + 1}"):
        assert "--allowed-media-domains" in refusal(url, other)
    assert f"'{host.name}'" in refusal(f"http://localhost@{host.name}/a.png", "localhost")
    assert f"'{host.name}'" in refusal(f"{host.url}#@localhost/a.png", "localhost")
    assert host.asked == []
    for listed in ("127.0.0.1", host.name, f"localhost, {host.name}"):
        assert read(url, listed) == FILE
    assert read(f"HTTP://LocalHost:{host.server_port}/a.png#top", "LOCALHOST") == FILE


def test_no_url_names_a_local_file(host, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    for url in (
        str(path),
        path.as_uri(),
        f"file://localhost{path}",
        f"//{host.name}/a.png",
        f"ftp://{host.name}",
    ):
        assert "reads no files" in refusal(url, "localhost", host.name)
    host.replies["/local"] = redirect(path.as_uri())
    assert "reads no files" in refusal(f"{host.url}/local", host.name)
    assert "not valid" in refusal("http://127.0.0.1:port/", host.name)


def test_each_redirect_is_checked(host):
    with image_host() as other:
        other.replies["/b%20%C3%A9.png?c=%2F"] = ok(FILE)
        host.replies["/first%20one"] = redirect("second")
        host.replies["/second"] = redirect(f"{other.url}/b é.png?c=%2F")
        message = refusal(f"{host.url}/first one", host.name)
        assert "redirects" in message and "--allowed-media-domains" in message
        assert other.asked == []
        assert read(f"{host.url}/first one", host.name, other.name) == FILE
    host.replies["/loop"] = redirect("/loop")
    assert "over 5 times" in refusal(f"{host.url}/loop", host.name)


def test_a_host_that_fails(host):
    assert "status 404" in refusal(f"{host.url}/b.png", host.name)
    for reply in (ok(FILE)[:-1], b"nonsense\r\n", b"", redirect("http://[")):
        host.replies["/broken"] = reply
        assert "broken" in refusal(f"{host.url}/broken", host.name)


def test_a_requests_files_share_the_limit_on_bytes(host):
    files = ImageFiles(EngineSettings(allowed_media_domains=(host.name,), max_image_bytes=2 * len(FILE)))
    assert files.read(f"{host.url}/a.png", NAME) == files.read(f"data:;base64,{BASE64}", NAME)
    with pytest.raises(RequestError, match="--max-image-bytes"):
        files.read("data:,a", NAME)

    host.replies["/claimed"] = b"HTTP/1.0 200 OK\r\nContent-Length: 1000000000000\r\n\r\n"
    host.replies["/unstated"] = b"HTTP/1.0 200 OK\r\n\r\n" + FILE
    host.replies["/chunked"] = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffffffffff\r\n" + FILE
    assert read(f"{host.url}/unstated", host.name, max_image_bytes=len(FILE)) == FILE
    for path in ("/claimed", "/unstated", "/chunked"):
        assert "--max-image-bytes" in refusal(host.url + path, host.name, max_image_bytes=len(FILE) - 1)


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nHeader: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_a_host_that_drips_is_cut_off(host, start):
    has_finished = []

    def drip():
        yield start
        for _ in range(300):
            time.sleep(0.1)
            yield b"a"
        has_finished.append(True)

    host.replies["/slow"] = drip
    assert "--max-image-fetch-seconds" in refusal(f"{host.url}/slow", host.name, max_image_fetch_seconds=1)
    assert not has_finished


def test_https_checks_the_certificate(monkeypatch, tmp_path):
    authority = trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with image_host(tls) as host:
        host.replies["/a.png"] = ok(FILE)
        assert "certificate" in refusal(f"{host.url}/a.png", host.name)
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert read(f"{host.url}/a.png", host.name) == FILE


@pytest.mark.parametrize("entry", ["*", "https://example.com", "example.com/images"])
def test_a_listed_host_must_be_a_host(entry):
    with pytest.raises(SettingsError, match="--allowed-media-domains must be like"):
        EngineSettings(allowed_media_domains=(entry,))
