"""Reads the image files that go with a chat's message."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from octavo.server.errors import RequestError, SettingsError


def image_part(name: str) -> dict[str, Any]:
    """Makes a message's part of a file. Raises SettingsError if that cannot be read, or is no image."""
    from octavo.server.images.decoding import media_type
    from octavo.server.images.sources import data_url

    try:
        file = Path(os.path.expanduser(name)).read_bytes()  # noqa: PTH111 (Path's own may raise)
        return {"type": "image_url", "image_url": {"url": data_url(file, media_type(file, name))}}
    except OSError as error:
        raise SettingsError("cannot read the image", f"{name}: {error.strerror}") from None
    except RequestError as error:
        raise SettingsError("cannot send", error.fault.rstrip(".")) from None


def file_names(typed: str) -> list[str]:
    """Reads what follows /image: a name as it is, or names as a terminal quotes files that are dropped."""
    if not os.path.lexists(os.path.expanduser(typed)):  # noqa: PTH111
        with suppress(ValueError):  # a quote is left open
            return shlex.split(typed)
    return [typed]
