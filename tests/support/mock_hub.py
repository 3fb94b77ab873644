"""A Hugging Face hub on loopback, from which the real huggingface_hub fills a scratch cache."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download

_ROUTES = {
    "info": re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()"),
    "tree": re.compile(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)()"),
    "file": re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)"),
}


def _digest(content):
    return hashlib.sha256(content).hexdigest()


class MockHub:
    def __init__(self, cache):
        self.cache = cache
        self.fetched = []  # the files whose content was sent, in order
        self.refusals = {}  # a file's name, or "" for a listing -> a status and headers
        self._revisions = {}  # a repository -> a branch, a tag or a commit -> a commit
        self._commits = {}  # a commit -> a file's name -> its content
        self._weights = {}  # a digest -> content

    def publish(self, repository, folder, revision="main"):
        """Commits a folder's files. Returns the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = _digest(f"commit {len(self._commits)}".encode())[:40]
        self._commits[commit] = files
        self._revisions.setdefault(repository, {}).update({revision: commit, commit: commit})
        return commit

    def folder(self, repository):
        return self.cache / f"models--{repository.replace('/', '--')}"

    @contextmanager
    def offline(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            yield

    def answer(self, method, path):
        """Gives a status, headers and a body."""
        matches = ((route, pattern.fullmatch(path)) for route, pattern in _ROUTES.items())
        route, match = next(((route, match) for route, match in matches if match), (None, None))
        if match is None:
            return 404, {}, b""
        repository, revision, file = (unquote(part or "") for part in match.groups())
        if file in self.refusals:
            return *self.refusals[file], b""
        if repository not in self._revisions:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self._revisions[repository].get(revision or "main")
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route == "file":
            return self._file(method, commit, file)
        files = self._commits[commit]
        if route == "tree":
            body = [{"type": "file", "path": f, "size": len(c), "oid": _digest(c)} for f, c in files.items()]
        else:
            body = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 200, {}, json.dumps(body).encode()

    def xet_get(self, *, incomplete_path, xet_file_data, displayed_filename, **_):
        """Stands in for the transfer from Xet's servers. What the library then does with the file is real."""
        self.fetched.append(Path(displayed_filename).name)
        incomplete_path.write_bytes(self._weights[xet_file_data.file_hash])

    def _file(self, method, commit, file):
        content = self._commits[commit].get(file)
        if content is None:
            return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
        digest = _digest(content)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest}"'}
        if file.endswith((".gguf", ".safetensors")):
            self._weights[digest] = content
            headers |= {"X-Xet-Hash": digest, "X-Xet-Refresh-Route": "/unused"}
        if method == "GET":
            self.fetched.append(file)
        return 200, headers, content


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.hub.answer(self.command, urlsplit(self.path).path)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(cache):
    """Points this process at a new hub and at `cache`, in the default layout, with its shared blob store."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.hub = MockHub(cache)
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_DISABLE_SHARED_BLOBS": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(file_download, "xet_get", server.hub.xet_get)
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.005})
        thread.start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            thread.join()
