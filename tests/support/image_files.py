"""Image files as clients send them, and a host on loopback that serves them well or badly."""

import io
import struct
import threading
import zlib
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png(width, height, rows=b"", depth=8, colour_type=2):
    """Writes a PNG by its specification. With no `rows`, it only claims its size."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def in_base64(image):
    return b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def url_of(image):
    return f"data:image/png;base64,{in_base64(image)}"


def image_part(image, **fields):
    """A chat's part for an image, a file or a URL."""
    return {
        "type": "image_url",
        "image_url": {"url": image if isinstance(image, str) else url_of(image), **fields},
    }


def user(*parts):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
    return {"role": "user", "content": content}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        reply = self.server.replies.get(self.path, b"HTTP/1.0 404 Not Found\r\n\r\n")
        with suppress(ConnectionError):
            for piece in [reply] if isinstance(reply, bytes) else reply():
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


def ok(file):
    return b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(file), file)


def redirect(url):
    return f"HTTP/1.0 302 Found\r\nLocation: {url}\r\n\r\n".encode()


@contextmanager
def image_host(tls=None):
    """Its `replies` has each path's raw reply, or a generator of its pieces. `asked` lists the paths."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        host.replies = {}
        host.asked = []
        host.name = f"127.0.0.1:{host.server_port}"
        host.url = f"{'https' if tls else 'http'}://{host.name}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()
