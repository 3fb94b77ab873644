"""Drives Firefox through Marionette, its own remote protocol, since Playwright needs a patched build."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager

from tests.support.servers import eventually

_ELEMENT = "element-6066-11e4-a52e-4f735466cecf"  # the key under which WebDriver gives an element's id
_PREFERENCES = {
    "marionette.port": 0,  # it then writes the port that it took into the profile
    # It looks up no name and uses no proxy, so its background services reach nothing.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
}


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive()  # its greeting
        self.command("NewSession")
        self.command("SetTimeouts", implicit=30_000)

    def command(self, name, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._receive()
        assert error is None, error
        return result

    def find(self, selector):
        """Waits for an element, and returns its id."""
        return self.command("FindElement", using="css selector", value=selector)["value"][_ELEMENT]

    def click(self, selector):
        self.command("ElementClick", id=self.find(selector))

    def type(self, selector, text):
        self.command("ElementSendKeys", id=self.find(selector), text=text)

    def evaluate(self, expression):
        return self.command("ExecuteScript", script=f"return {expression}", args=[])["value"]

    def _receive(self):
        """Reads a message, which is its length, a colon and JSON."""
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))


@contextmanager
def launched(program, profile):
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in _PREFERENCES.items()]
    (profile / "user.js").write_text("\n".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    port_file = profile / "MarionetteActivePort"
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile)}) as process:
        try:
            eventually(lambda: port_file.exists() and port_file.read_text())
            address = ("127.0.0.1", int(port_file.read_text()))
            with socket.create_connection(address, timeout=60) as connection:
                yield Firefox(connection.makefile("rwb"))
        finally:
            process.kill()
