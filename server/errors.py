"""Errors whose messages are written for the user, and say what to change.

The Python API rewords the flags and routes that they name, so those are kept apart from the user's own text.
"""

CLIENT_LEFT = 499  # nginx's status for it, which only the log and the metrics see


class SettingsError(ValueError):
    """The server cannot start as it was asked to."""

    def __init__(self, fault: str, given: str = "") -> None:
        """`given` ends the message. Where the Python API can raise this, only `given` may quote the user."""
        super().__init__(f"{fault} {given}" if given else fault)
        self.fault, self.given = fault, given


class RequestError(Exception):
    """One request is refused, or has failed. The fields are those of OpenAI's error object."""

    def __init__(
        self,
        fault: str,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
        *,
        hint: str = "",
    ) -> None:
        """`hint` ends the message, and never quotes the user."""
        self.fault, self.hint, self.param, self.code, self.status = fault, hint, param, code, status
        super().__init__(self.message)

    @property
    def message(self) -> str:
        return f"{self.fault} {self.hint}" if self.hint else self.fault
