"""Fetches a model from the Hugging Face hub into its standard cache, which then serves with no network."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from octavo.model.architectures import family
from octavo.model.errors import ModelError
from octavo.model.formats import gguf_file, huggingface
from octavo.model.formats.huggingface_config import read_config
from octavo.model.formats.huggingface_vocabulary import DEFINITIONS

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OPTIONAL = re.compile(
    r"(generation_config|tokenizer_config|special_tokens_map|added_tokens|modules|[0-9]_Pooling/config)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_USUAL_TYPE = "Q4_K_M"

Get = Callable[[str], Path]  # a file's name in the repository -> where it is on this machine


def fetch(name: str, revision: str | None = None) -> Path:
    """The folder or the GGUF file of `owner/repository`, which may end in `:TYPE` to pick one GGUF."""
    try:
        return download(name, revision)
    except ModelError:
        if revision or (path := cached(name)) is None:
            raise
        return path


def download(name: str, revision: str | None = None) -> Path:
    """Of that revision or the newest, whatever the cache lacks."""
    repository, _, tag = name.partition(":")
    with _explained(name):
        validate_repo_id(repository)
        listing = HfApi().model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        files = {file.rfilename for file in listing.siblings or ()}
        return _gather(
            name, tag, files, lambda file: Path(hf_hub_download(repository, file, revision=listing.sha))
        )


def cached(name: str) -> Path | None:
    """The latest download that came to its end. An update that failed leaves a later one that did not."""
    repository, _, tag = name.partition(":")
    snapshots = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]), "snapshots")
    for folder in sorted(snapshots.glob("*"), key=lambda folder: -folder.stat().st_mtime):
        files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        with suppress(ModelError):
            return _gather(repository, tag, files, folder.joinpath)
    return None


def _gather(name: str, tag: str, files: set[str], get: Get) -> Path:
    def need(file: str) -> Path:
        if file not in files:
            raise ModelError(name, f"missing: the repository has no {file}")
        return get(file)

    has_safetensors = _WEIGHTS in files or _INDEX in files
    if tag or (not has_safetensors and any(file.endswith(".gguf") for file in files)):
        first, *_ = [need(part) for part in gguf_parts(name, tag, files)]
        return first
    if not has_safetensors and any(file.startswith("pytorch_model") for file in files):
        raise huggingface.pickled(name)
    folder = need("config.json").parent
    family(read_config(folder))  # refuses before the long download
    need(next((file for file in DEFINITIONS if file in files), DEFINITIONS[0]))
    # The weights come last, so that a folder that has them all is complete.
    weights = (
        huggingface.shard_names(need(_INDEX)) if _INDEX in files and _WEIGHTS not in files else [_WEIGHTS]
    )
    for file in (*sorted(filter(_OPTIONAL.fullmatch, files)), *weights):
        need(file)
    return folder


def gguf_parts(name: str, tag: str, files: set[str]) -> list[str]:
    models = sorted(
        f for f in files if f.endswith(".gguf") and "mmproj" not in f and gguf_file.is_first_part(f)
    )
    ending = re.compile(
        rf"(^|[-._/]){re.escape(tag or _USUAL_TYPE)}(-[0-9]{{5}}-of-[0-9]{{5}})?(\.gguf)?$", re.IGNORECASE
    )
    matches = models if len(models) == 1 and not tag else list(filter(ending.search, models))
    matches = [
        file for file in matches if not gguf_file.PART_NAME.fullmatch(file)
    ] or matches  # whole, if both
    if len(matches) != 1:
        listed = (
            f"add :TYPE or :FILE to pick one of {', '.join(matches or models)}"
            if models
            else "it has no GGUF"
        )
        raise ModelError(name, f"missing: no single GGUF file is {tag or _USUAL_TYPE}; {listed}")
    split = gguf_file.PART_NAME.fullmatch(matches[0])
    return [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))] if split else matches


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
