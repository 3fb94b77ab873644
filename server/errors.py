"""Errors whose messages are written for the user, and say what to change."""

CLIENT_LEFT = 499  # nginx's status for it, which only the log and the metrics see


class SettingsError(ValueError):
    """The server cannot start as it was asked to."""


class RequestError(Exception):
    """One request is refused, or has failed. The fields are those of OpenAI's error object."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.message, self.param, self.code, self.status = message, param, code, status
