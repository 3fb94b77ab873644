"""Fetches a model from the Hugging Face hub into its standard cache, which then serves with no network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from octavo.model.errors import ModelError

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_REQUIRED = ("config.json", "tokenizer.json")
_OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def fetch(name: str, vet: Callable[[Path], object], shard_names: Callable[[Path], list[str]]) -> Path:
    """The model's folder. `vet(folder)` sees config.json first, so it can refuse before the long download."""
    with _explained(name):
        validate_repo_id(name)
    try:
        with _explained(name):
            return _download(name, vet, shard_names)
    except ModelError:
        if (cached := _cached(name, shard_names)) is None:
            raise
        return cached


def _cached(name: str, shard_names: Callable[[Path], list[str]]) -> Path | None:
    """The folder of the latest download that came to its end. An update that failed leaves a later one."""

    def complete(folder: Path) -> bool:
        weights = shard_names(folder / _INDEX) if (folder / _INDEX).exists() else [_WEIGHTS]
        return all((folder / file).exists() for file in (*_REQUIRED, *weights))

    snapshots = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots")
    return max(filter(complete, snapshots.glob("*")), key=lambda folder: folder.stat().st_mtime, default=None)


def _download(name: str, vet: Callable[[Path], object], shard_names: Callable[[Path], list[str]]) -> Path:
    listing = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    present = {file.rfilename for file in listing.siblings or ()}

    def get(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=listing.sha))

    for file in (*_REQUIRED, _INDEX if _INDEX in present else _WEIGHTS):
        if file not in present:
            raise ModelError(name, f"unsupported: the repository has no {file}")
    folder = get("config.json").parent
    vet(folder)
    # The weights come last, so that a folder that has them all is complete.
    for file in sorted(present):
        if file in (*_REQUIRED, *_OPTIONAL) or file.startswith("additional_chat_templates/"):
            get(file)
    for file in [_WEIGHTS] if _WEIGHTS in present else shard_names(get(_INDEX)):
        get(file)
    return folder


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError:
        raise ModelError(name, "missing: no such file or folder, and not a Hugging Face name") from None
    except errors.GatedRepoError:
        cause = "gated: accept its terms on its Hugging Face page, then set HF_TOKEN or run `hf auth login`"
        raise ModelError(name, cause) from None
    except errors.RepositoryNotFoundError:
        cause = "missing: no such file, folder or Hugging Face model (a private one needs HF_TOKEN)"
        raise ModelError(name, cause) from None
    except Exception as error:  # the HTTP library, and so its errors, differ between versions of the hub's
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = f"HTTP {status}" if status else str(error).strip().partition("\n")[0] or type(error).__name__
        cause = f"missing: no such file or folder, and the download from Hugging Face failed: {reason:.200}"
        raise ModelError(name, cause) from None
