"""Anthropic's error object."""

from octavo.server.errors import RequestError
from octavo.server.protocol.replies import Json

_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def error_object(error: RequestError) -> Json:
    default = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES_BY_STATUS.get(error.status, default)
    fields: Json = {"type": kind, "message": _message(error)}
    if error.param == "thread":
        # The `anthropic` package's tool runner asks for a thread. This code makes it go on without one.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


def _message(error: RequestError) -> str:
    """Renames the field that a message is about, since the generation path uses OpenAI's names."""
    param = error.param or ""
    if param == "stop" and error.message.startswith("stop:"):
        return error.message.replace(param, "stop_sequences", 1)
    if param.startswith("tools[") and param.endswith("].parameters"):
        return error.message.replace(param, f"{param.removesuffix('parameters')}input_schema", 1)
    return error.message
