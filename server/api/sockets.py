"""The listening socket. It needs no web framework, so a busy port is reported at once."""

import os
import socket

from octavo.server.errors import SettingsError


def listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first, since that is what most clients try for a name such as localhost.
        family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise SettingsError(
            f"cannot listen on {host!r} port {port}: {reason}; change --host or --port"
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def local_url(listener: socket.socket) -> str:
    """An address at which this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
