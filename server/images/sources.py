"""Gets the files of a request's images: from data: URLs, and from the hosts that the server may fetch from.

No URL ever names a local file.
"""

import base64
import binascii
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from string import punctuation, whitespace
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from octavo import __version__
from octavo.server.errors import RequestError
from octavo.server.settings import EngineSettings

_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADERS = {"User-Agent": f"Octavo/{__version__}", "Accept": "image/png, image/jpeg, image/webp, image/gif"}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SEND_DATA = "Send the image itself, as data:image/png;base64,..."


class ImageFiles:
    """Reads the files of one request, which share the limits on bytes and on time."""

    def __init__(self, limits: EngineSettings) -> None:
        self._limits = limits
        self._bytes_left = limits.max_image_bytes
        self._deadline = time.monotonic() + limits.max_image_fetch_seconds

    def read(self, url: str, name: str) -> bytes:
        """Returns the file at a URL, or raises a RequestError that starts with `name`."""
        url = url.strip()
        file = _data_of(url, name) if url[:5].lower() == "data:" else self._fetch(url, name)
        if len(file) > self._bytes_left:
            raise self._too_many_bytes(name)
        self._bytes_left -= len(file)
        return file

    def _fetch(self, url: str, name: str) -> bytes:
        """Follows redirects itself, so that each one's host is checked before anything is sent to it."""
        for redirects in range(_MOST_REDIRECTS + 1):
            parts = self._allowed(
                url, name, "the image's URL" + (" redirects to one that" if redirects else "")
            )
            with self._response(parts, name) as response:
                if response.status == 200:
                    return self._body(response, name)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise _not_fetched(name, f"its host answered with status {response.status}")
                url = urljoin(url, _quoted(response.headers["Location"].encode("latin-1")))
        raise _not_fetched(name, f"its URL redirects over {_MOST_REDIRECTS} times")

    def _allowed(self, url: str, name: str, subject: str) -> SplitResult:
        """Splits a URL if its host is listed. The connection goes to the very host that was checked here."""
        try:
            parts = urlsplit(url)
            port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        except ValueError:
            raise _refused(name, f"{subject} is not valid", _SEND_DATA) from None
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            hint = f"{_SEND_DATA} The server reads no files, and fetches only from --allowed-media-domains."
            raise _refused(name, f"{subject} does not start with data:, http:// or https://", hint)
        if not {(parts.hostname, None), (parts.hostname, port)} & self._limits.media_hosts:
            host = parts.netloc.rpartition("@")[2]  # with any port, since the list may have only another
            hint = f"{_SEND_DATA} Or add its host to --allowed-media-domains."
            raise _refused(name, f"{subject} is at {host!r:.200}, which is not allowed", hint)
        return parts

    @contextmanager
    def _response(self, parts: SplitResult, name: str) -> Iterator[HTTPResponse]:
        """Sends a GET, and words any failure of the exchange."""
        assert parts.hostname
        connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        try:
            with closing(connect(parts.hostname, port, timeout=self._seconds_left())) as connection:
                connection.connect()
                with _cut_off_after(connection.sock, self._seconds_left()):
                    connection.request("GET", _quoted(target.encode()), headers=_HEADERS)
                    with connection.getresponse() as response:
                        yield response
                self._seconds_left()  # a body of no stated length seems whole when it is cut off
        except (OSError, HTTPException, ValueError) as error:
            if time.monotonic() < self._deadline:
                raise _not_fetched(name, getattr(error, "strerror", None) or "the reply was broken") from None
            cause = f"a request's images must come within {self._limits.max_image_fetch_seconds} s"
            raise _not_fetched(name, cause, "Try again, or raise --max-image-fetch-seconds.") from None

    def _body(self, response: HTTPResponse, name: str) -> bytes:
        """Reads at most a byte more than is allowed, and nothing if the stated length is too much."""
        if (response.length or 0) > self._bytes_left:
            raise self._too_many_bytes(name)
        return response.read() if response.length is not None else response.read(self._bytes_left + 1)

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _too_many_bytes(self, name: str) -> RequestError:
        fault = f"{name}: a request's images may have at most {self._limits.max_image_bytes:,} bytes in all."
        return RequestError(fault, name, "image_too_large", hint="Send less, or raise --max-image-bytes.")


def data_url(file: bytes, media_type: str = "") -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def _data_of(url: str, name: str) -> bytes:
    """Decodes a data: URL. Its base64 may be wrapped in lines, URL-safe, percent-encoded or unpadded."""
    header, comma, text = url.partition(",")
    if not comma:
        raise _refused(name, "the image's data: URL has no comma", _SEND_DATA)
    # Quoted-printable is percent-encoding with another sign. urllib's decoder takes far more memory.
    payload = binascii.a2b_qp(text.encode().replace(b"=", b"=3D").replace(b"%", b"="))
    if "base64" not in header.lower():
        return payload
    digits = payload.translate(_FROM_URL_SAFE, whitespace.encode()).rstrip(b"=")
    try:
        # Strictly, since a decoder that skips a stray character shifts every byte after it.
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        fault = f"{name}: the image's base64 is damaged. It starts with {text[:20]!a}."
        raise RequestError(fault, name, "invalid_image") from None


def _quoted(url: bytes) -> str:
    """Percent-encodes only what cannot be sent as it is, such as spaces and letters beyond ASCII."""
    return quote(url, safe=punctuation)


@contextmanager
def _cut_off_after(connection: socket.socket, seconds: float) -> Iterator[None]:
    """Ends a connection when the time is up. Its own timeout starts anew with each byte that drips in."""

    def cut_off() -> None:
        with suppress(OSError):  # it has just been closed
            connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(seconds, cut_off)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _refused(name: str, cause: str, hint: str) -> RequestError:
    return RequestError(f"{name}: {cause}.", name, "invalid_image_url", hint=hint)


def _not_fetched(name: str, cause: str, hint: str = "") -> RequestError:
    return _refused(name, f"the image could not be fetched: {cause}", hint)
