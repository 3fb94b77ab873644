"""The errors of loading a model and of running one."""

from pathlib import Path


class ModelError(Exception):
    """A model cannot be loaded. The message is one line: the file, then the cause."""

    def __init__(self, source: Path | str, cause: str) -> None:
        self.source = source
        self.cause = cause
        # Names come from the file, and must not break the line or drive the terminal.
        line = f"{source}: {cause}"
        super().__init__("".join(c if c.isprintable() else repr(c)[1:-1] for c in line))


class BackendLost(Exception):
    """A device or another rank was lost, with its weights and KV cache. The message is a full sentence."""
