"""Models on the Hugging Face hub, and the standard cache that serves them with no network."""

from dataclasses import replace

from huggingface_hub import constants

from octavo.model.errors import ModelError
from octavo.model.hub.cache import cached, snapshots
from octavo.model.hub.contents import Located
from octavo.model.hub.download import DownloadFailed, download
from octavo.model.hub.names import HubName, parse_name

__all__ = ["cached", "download", "fetch", "parse_name"]


def fetch(name: HubName) -> Located:
    """Downloads what the cache lacks of a model or, if that fails, finds it in the cache."""
    try:
        return download(name)
    except ModelError as error:
        failure = error
    try:
        located = cached(name)
    except ModelError as error:
        # The hub's own answer says the most. Without one, what the cache lacks does.
        if isinstance(failure, DownloadFailed) and snapshots(name.repository):
            raise ModelError(error.source, f"{error.cause} (the download failed: {failure.reason})") from None
        raise failure from None
    if constants.HF_HUB_OFFLINE:
        return located
    reason = failure.reason if isinstance(failure, DownloadFailed) else failure.cause
    return replace(located, notes=(*located.notes, f"This is the cached copy. Its update failed: {reason}"))
