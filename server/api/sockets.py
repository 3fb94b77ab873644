"""The listening socket. It needs no web framework, so a busy port is reported at once."""

import contextlib
import os
import resource
import socket
import ssl
from ipaddress import ip_address
from typing import Any

from octavo.server.errors import SettingsError
from octavo.server.settings import HttpSettings

_WANTED_FILES = (65536, 10240)  # macOS refuses more than the second


def listen(host: str, port: int) -> socket.socket:
    try:
        family, address = _resolve(host, port)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise SettingsError(
            f"cannot listen on {host!r} port {port}: {reason}; change --host or --port"
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(host: str) -> bool:
    return ip_address(_resolve(host, 0)[1][0]).is_loopback


def local_url(listener: socket.socket, *, tls: bool = False) -> str:
    """An address at which this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http{'s' * tls}://{f'[{host}]' if ':' in host else host}:{port}"


def tls_context(settings: HttpSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")  # never a prompt
    except OSError as error:
        files = " and ".join(filter(None, (settings.ssl_certfile, settings.ssl_keyfile)))
        is_content = isinstance(error, ssl.SSLError)
        reason = (
            "it takes a PEM certificate and its own key, with no password" if is_content else error.strerror
        )
        raise SettingsError(f"cannot start TLS with {files}: {reason}") from None
    return context


def allow_many_connections() -> None:
    """The usual limit on open files, 1,024 or 256, is less than a full queue needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_FILES:
        with contextlib.suppress(ValueError, OSError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return None


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """IPv4 first, since that is what most clients try for a name such as localhost."""
    family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
    return family, address
