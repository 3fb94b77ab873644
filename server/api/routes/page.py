"""GET / and /web/...: the browser page. Its files are the same for everyone, so they need no key."""

from hashlib import sha256
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

router = APIRouter(include_in_schema=False)

# `mimetypes` would ask the host, which may be wrong, and a browser refuses a module of the wrong type.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
_FOLDER = Path(__file__).parents[2] / "web"
_ASSETS = {
    file.relative_to(_FOLDER).as_posix(): file
    for pattern in ("*.css", "*.js", "*.svg", "vendor/*.mjs")
    for file in _FOLDER.glob(pattern)
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "object-src 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any string as HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could leave a browser with a mixture of old and new modules
}

PAGE_PATHS = frozenset({"/", *(f"/web/{name}" for name in _ASSETS)})


@router.api_route("/", methods=["GET", "HEAD"])
def page(http_request: Request) -> Response:
    return _file_response(http_request, _FOLDER / "index.html")


@router.api_route("/web/{name}", methods=["GET", "HEAD"])
def asset(name: str, http_request: Request) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return _file_response(http_request, _ASSETS[name])


@router.api_route("/web/vendor/{name}", methods=["GET", "HEAD"])
def vendored_asset(name: str, http_request: Request) -> Response:
    return asset(f"vendor/{name}", http_request)


def _file_response(http_request: Request, file: Path) -> Response:
    content = file.read_bytes()
    headers = _HEADERS | {"ETag": f'"{sha256(content).hexdigest()[:32]}"'}
    # The client's tag may be one of a list, or have been made weak by a proxy.
    if headers["ETag"] in http_request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, media_type=_MEDIA_TYPES[file.suffix], headers=headers)
