"""The listening sockets. They need no web framework, so a busy port is reported at once."""

import contextlib
import errno
import os
import resource
import socket
import ssl
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TypeAlias

from octavo.server.errors import SettingsError
from octavo.server.settings import HttpSettings

Address: TypeAlias = IPv4Address | IPv6Address

_FILE_LIMITS = (65536, 10240)  # tried in order, since macOS refuses more than the second
# These come from a kernel without IPv6, and from one that has it turned off.
_FAMILY_UNAVAILABLE = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_PORT_RETRIES = 10


@contextlib.contextmanager
def listening(host: str, port: int) -> Iterator[list[socket.socket]]:
    """Listens on one port, in each address family that `host` stands for and this machine has."""
    with _as_settings_error(host, port):
        listeners = _bind_all(_addresses(host), port)
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(listener) for listener in listeners]


def listen(address: str, port: int) -> socket.socket:
    """Listens on one address."""
    with _as_settings_error(address, port):
        return _bind(_addresses(address)[0], port)


def is_loopback(host: str) -> bool:
    return _addresses(host)[0].is_loopback


def local_url(listener: socket.socket, *, tls: bool = False) -> str:
    """Returns a URL at which this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if tls else "http"
    return f"{scheme}://{host}:{port}"


def tls_context(settings: HttpSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")  # never a prompt
    except OSError as error:
        files = " and ".join(filter(None, (settings.ssl_certfile, settings.ssl_keyfile)))
        reason = error.strerror
        if isinstance(error, ssl.SSLError):
            reason = "it takes a PEM certificate and its own key, with no password"
        raise SettingsError(f"cannot start TLS with {files}: {reason}") from None
    return context


def allow_many_connections() -> None:
    """Raises the limit on open files. The usual one, 1,024 or 256, is less than a full queue needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _FILE_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return None


def _addresses(host: str) -> list[Address]:
    """Resolves a host to at most one address of each family, IPv4's first."""
    # Browsers and curl try both loopbacks for localhost, whatever the hosts file says.
    if host.lower().removesuffix(".") == "localhost":
        return [IPv4Address("127.0.0.1"), IPv6Address("::1")]
    by_family: dict[int, Address] = {}
    for family, _, _, _, address in sorted(socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)):
        zone = f"%{int(address[-1])}" if family == socket.AF_INET6 and address[-1] else ""
        by_family.setdefault(family, ip_address(f"{address[0]}{zone}"))
    first, *others = by_family.values()
    if first == IPv6Address("::"):
        # One socket for both would give IPv4 clients as ::ffff:..., which FORWARDED_ALLOW_IPS does not match.
        return [IPv4Address("0.0.0.0"), first]
    # The checks of Host go by the first address, and a name for loopback must not also open the network.
    return [first, *(other for other in others if other.is_loopback == first.is_loopback)]


def _bind_all(addresses: list[Address], port: int) -> list[socket.socket]:
    """Binds the addresses to one port. For port 0, it looks for one that is free in every family."""
    for _ in range(0 if port else _PORT_RETRIES):
        try:
            return _bind_on_one_port(addresses, port)
        except OSError as error:  # a port that is free in one family may be taken in the other
            if error.errno != errno.EADDRINUSE:
                raise
    return _bind_on_one_port(addresses, port)


def _bind_on_one_port(addresses: list[Address], port: int) -> list[socket.socket]:
    """Binds the addresses whose family this machine has. The first of them settles a port of 0."""
    listeners: list[socket.socket] = []
    unavailable: list[OSError] = []
    with contextlib.ExitStack() as on_failure:
        for address in addresses:
            try:
                listeners.append(on_failure.enter_context(_bind(address, port)))
                port = listeners[0].getsockname()[1]
            except OSError as error:
                if error.errno not in _FAMILY_UNAVAILABLE:
                    raise
                unavailable.append(error)
        if not listeners:
            raise unavailable[0]
        on_failure.pop_all()
    return listeners


def _bind(address: Address, port: int) -> socket.socket:
    family, _, _, _, socket_address = socket.getaddrinfo(str(address), port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(socket_address, family=family, backlog=2048)
    # Connections inherit this. Without it, a token can wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def _as_settings_error(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise SettingsError(
            f"cannot listen on {host!r} port {port}: {reason}; change --host or --port"
        ) from None
