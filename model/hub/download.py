"""Fetches a model from the hub into its standard cache."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from octavo.model.errors import ModelError
from octavo.model.hub import cache
from octavo.model.hub.contents import Located, gather
from octavo.model.hub.names import MAIN, HubName


class DownloadFailed(ModelError):
    """The network, the hub or the disk failed, which says nothing of the model."""

    def __init__(self, name: HubName, reason: str) -> None:
        cause = f"missing: no such file or folder, and the download from Hugging Face failed: {reason}"
        super().__init__(name.text, cause)
        self.reason = reason


def download(name: HubName) -> Located:
    """Fetches whatever the cache lacks of the commit that the revision names now."""
    with _explained(name):
        listing = HfApi().model_info(
            name.repository,
            revision=None if name.revision == MAIN else name.revision,
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        commit = str(listing.sha)
        files = {file.rfilename for file in listing.siblings or ()}

        def need(file: str) -> Path:
            if file not in files:
                raise ModelError(name.text, f"missing: the repository has no {file}")
            return Path(hf_hub_download(name.repository, file, revision=commit))

        try:
            located = gather(name, files, need)
        finally:
            cache.record_absent(name.repository, commit, files)
    # Only now does the revision move, so that an update that fails leaves the last whole copy in use.
    if cache.refs(name.repository).get(name.revision) != commit:
        with suppress(ModelError), _explained(name):  # the model itself is whole, even in a read-only cache
            _carry_over(name.repository, commit, files)
        with suppress(OSError):
            cache.record_ref(name.repository, name.revision, commit)
    return located


def _carry_over(repository: str, commit: str, files: Collection[str]) -> None:
    """Links the unchanged GGUFs of earlier commits into this one, since `hf cache prune` deletes those."""
    earlier = {file for snapshot in cache.snapshots(repository) for file in cache.files_in(snapshot)}
    for file in sorted(file for file in earlier if file.endswith(".gguf") and file in files):
        if not hf_hub_download(repository, file, revision=commit, dry_run=True).will_download:
            hf_hub_download(repository, file, revision=commit)


@contextmanager
def _explained(name: HubName) -> Iterator[None]:
    """Turns whatever the hub's library raises into a `ModelError` that says what to do."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, differ between versions of the hub's
        # The library reports most refusals as a file that is not in the cache, with the refusal as its cause.
        is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
        raise _explanation(name, error.__cause__ or error if is_wrapper else error) from None


def _explanation(name: HubName, error: BaseException) -> ModelError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    page = f"{constants.ENDPOINT}/{name.repository}"
    remedy = f"accept its terms at {page}, then set HF_TOKEN to that account's token or run `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        cause = f"gated: {remedy}"
    elif status == 403:
        cause = f"gated, or closed to you (HTTP 403): {remedy}; a fine-grained token must allow gated models"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"missing: the repository has no branch, tag or commit {name.revision}"
    elif isinstance(error, errors.RepositoryNotFoundError):
        cause = "missing: no such file, folder or Hugging Face model (a private one needs HF_TOKEN)"
    elif status == 401:
        cause = "Hugging Face refused your token (HTTP 401): correct HF_TOKEN, or run `hf auth login`"
    elif isinstance(error, errors.OfflineModeIsEnabled):
        return DownloadFailed(name, "HF_HUB_OFFLINE is set")
    else:
        reason = f"HTTP {status}" if status else str(error).strip().partition("\n")[0] or type(error).__name__
        return DownloadFailed(name, reason[:200])
    return ModelError(name.text, cause)
