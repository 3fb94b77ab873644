"""What loading a model raises, and what running one does."""

from pathlib import Path


class ModelError(Exception):
    """A model cannot be loaded. The message is one line: the file, then the cause."""

    def __init__(self, source: Path | str, cause: str) -> None:
        self.source, self.cause = source, cause
        # Names come from the file, and must not break the line or drive the terminal.
        line = f"{source}: {cause}"
        super().__init__("".join(c if c.isprintable() else repr(c)[1:-1] for c in line))


class BackendLost(Exception):
    """The weights and the KV cache are gone, with a device or another process. The message is a sentence."""
