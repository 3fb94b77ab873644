"""Which addresses answer, and how long a connection is kept."""

import asyncio
import errno
import os
import socket

import pytest

from octavo.server.api.app import build_app
from octavo.server.api.transport import sockets
from octavo.server.api.transport.listener import HttpServer
from octavo.server.errors import SettingsError
from octavo.server.runtime.registry import Registry
from octavo.server.settings import HttpSettings
from tests.support.servers import eventually, hosting, needs_ipv6


def bound(listeners):
    (_,) = {listener.getsockname()[1] for listener in listeners}  # they share one port
    return [listener.getsockname()[0] for listener in listeners]


def refuse_ipv6(monkeypatch, numbers):
    """Each IPv6 socket fails with the next of these error numbers, while they last."""
    create_server = socket.create_server

    def create(address, *, family, **options):
        if family == socket.AF_INET6 and numbers:
            raise OSError(number := numbers.pop(), os.strerror(number))
        return create_server(address, family=family, **options)

    monkeypatch.setattr(socket, "create_server", create)


@needs_ipv6
@pytest.mark.parametrize(
    ("host", "addresses"),
    [
        ("localhost", ["127.0.0.1", "::1"]),
        ("LocalHost.", ["127.0.0.1", "::1"]),
        ("::", ["0.0.0.0", "::"]),
        ("[::]", ["0.0.0.0", "::"]),
        ("127.0.0.1", ["127.0.0.1"]),
        ("[::1]", ["::1"]),
    ],
)
def test_a_host_is_bound_in_each_family_that_it_stands_for(host, addresses):
    with sockets.listening(host, 0) as listeners:
        assert bound(listeners) == addresses


@needs_ipv6
@pytest.mark.parametrize(("other", "addresses"), [("::1", ["127.0.0.1", "::1"]), ("::", ["127.0.0.1"])])
def test_a_name_gets_both_families_but_loopback_stays_private(monkeypatch, other, addresses):
    resolve = socket.getaddrinfo

    def resolve_name(host, *arguments, **options):
        hosts = [other, "127.0.0.1"] if host == "name.test" else [host]
        return [found for each in hosts for found in resolve(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_name)
    with sockets.listening("name.test", 0) as listeners:
        assert bound(listeners) == addresses


@pytest.mark.parametrize("number", [errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL])
def test_without_ipv6_only_an_address_of_its_own_is_refused(monkeypatch, number):
    refuse_ipv6(monkeypatch, [number] * 3)
    for host, address in (("localhost", "127.0.0.1"), ("::", "0.0.0.0")):
        with sockets.listening(host, 0) as listeners:
            assert bound(listeners) == [address]
    with pytest.raises(SettingsError, match=os.strerror(number)), sockets.listening("::1", 0):
        pass


@needs_ipv6
def test_a_port_that_is_busy_in_one_family_is_refused_or_passed_over(monkeypatch):
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(SettingsError, match="in use"), sockets.listening("localhost", port):
            pass
    refuse_ipv6(monkeypatch, [errno.EADDRINUSE] * 2)
    with sockets.listening("localhost", 0) as listeners:
        assert bound(listeners) == ["127.0.0.1", "::1"]


class SkippingLoop(asyncio.SelectorEventLoop):
    """Its clock can be put forward."""

    skipped = 0

    def time(self):
        return super().time() + self.skipped

    async def skip(self, seconds):
        for _ in range(seconds):  # one at a time, for timers that set further timers
            self.skipped += 1
            await asyncio.sleep(0)


def test_an_idle_connection_outlasts_a_pool_of_120_seconds(tiny_runtime):
    settings = HttpSettings()
    server = HttpServer(build_app(Registry.of(tiny_runtime), settings), settings)

    async def converse(listener):
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        try:
            for idle_seconds in (121, 600):
                writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert b"200 OK" in await reader.readuntil(b"}")
                await asyncio.get_running_loop().skip(idle_seconds)
            assert await asyncio.wait_for(reader.read(), 60) == b""
        finally:
            writer.close()
            server.should_exit = True
            await serving

    with sockets.listen("127.0.0.1", 0) as listener, asyncio.Runner(loop_factory=SkippingLoop) as runner:
        runner.run(converse(listener))


def test_the_first_render_says_that_the_shutdown_has_changed(tiny_runtime, caplog):
    def notices():
        return [message for message in caplog.messages if "/render route was called" in message]

    with caplog.at_level("INFO", "octavo"), hosting(tiny_runtime, drain_seconds=1) as server:
        server.complete()
        assert not notices()
        for _ in range(2):
            server.http.post("/v1/completions/render", json={"prompt": "a"}).raise_for_status()
            eventually(notices)
    (notice,) = notices()
    assert "serve for 1 s more" in notice
