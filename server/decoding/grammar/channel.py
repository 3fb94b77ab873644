"""Messages over a socket. Neither end ever waits for the other, so a stuck peer holds nobody up."""

import pickle
import selectors
import socket
from collections import deque
from collections.abc import Iterable

_HEADER_BYTES = 4  # a message's length
_READ_BYTES = 1 << 16


class Channel:
    """One end of a socket of messages. Both ends are Octavo's own processes, so pickle is safe here."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.inbox: deque[object] = deque()
        self.is_open = True  # False once the peer has gone, though the inbox may still have messages
        self._socket = connection
        self._unsent = bytearray()
        self._unparsed = bytearray()

    def __del__(self) -> None:
        self.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: object) -> None:
        """Sends what the socket takes now. `exchange` sends the rest."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent += len(payload).to_bytes(_HEADER_BYTES) + payload
        self._flush()

    def exchange(self) -> None:
        """Sends and receives what can be, without waiting."""
        self._flush()
        self._read()
        while len(self._unparsed) >= _HEADER_BYTES:
            end = _HEADER_BYTES + int.from_bytes(self._unparsed[:_HEADER_BYTES])
            if len(self._unparsed) < end:
                break
            self.inbox.append(pickle.loads(self._unparsed[_HEADER_BYTES:end]))
            del self._unparsed[:end]

    def close(self) -> None:
        self.is_open = False
        self._socket.close()

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the peer has gone, which reading reports after its last messages
            self._unsent.clear()

    def _read(self) -> None:
        try:
            while received := self._socket.recv(_READ_BYTES):
                self._unparsed += received
                if len(received) < _READ_BYTES:
                    return
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        self.is_open = False


def wait_for(
    channels: Iterable[Channel], seconds: float | None, other: socket.socket | None = None
) -> list[object]:
    """Waits until some channels can exchange, or `other` can be read, and lists those."""
    with selectors.PollSelector() as selector:
        for channel in channels:
            writing = selectors.EVENT_WRITE if channel.has_unsent else 0
            selector.register(channel, selectors.EVENT_READ | writing)
        if other is not None:
            selector.register(other, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]
