"""Errors whose messages are written for the user, and say what to change.

A message is kept in two parts, because the Python API rewords the flags and routes that it names, and must
not reword any text that it quotes from the user.
"""

CLIENT_LEFT = 499  # nginx's status for a client that disconnected; only the log and the metrics see it


class SettingsError(ValueError):
    """The server cannot start as it was asked to."""

    def __init__(self, fault: str, given: str = "") -> None:
        """The message is `fault`, which says what is wrong, and then `given`.

        Where the Python API can raise this, only `given` may quote the user.
        """
        super().__init__(f"{fault} {given}" if given else fault)
        self.fault = fault
        self.given = given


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
        """The message is `fault`, which says what is wrong, and then `hint`, which never quotes the user."""
        self.fault = fault
        self.hint = hint
        self.param = param
        self.code = code
        self.status = status
        super().__init__(self.message)

    @property
    def message(self) -> str:
        return f"{self.fault} {self.hint}" if self.hint else self.fault
