"""Reads the ways in which people name a model on the hub."""

import re
from dataclasses import dataclass, replace
from urllib.parse import parse_qs

from huggingface_hub import constants, errors, parse_hf_uri
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from octavo.model.errors import ModelError

MAIN = constants.DEFAULT_REVISION

_URL = re.compile(r"[a-z]+://|(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_TAGGED_URL = re.compile(r"((?:\w+://|(?!\w+://))[^/]+/[^:?#]*):(.*)")  # a colon before the path is a port's
_PART_OF_A_FOLDER = re.compile(r"[^/]+\.(safetensors|json|md)")


@dataclass(frozen=True)
class HubName:
    text: str  # as the user gave it
    repository: str
    tag: str = ""  # picks a GGUF: a type, a file or a folder
    revision: str = MAIN
    with_mmproj: bool = False  # whether a GGUF's vision tower is wanted too


def parse_name(text: str, revision: str | None = None) -> HubName:
    """Reads `owner/name` or a URL on the hub. Either may end in `:TYPE` or `:FILE`."""
    name = _from_url(text) if _URL.match(text) else _from_plain(text)
    if revision is not None:
        if name.revision not in (MAIN, revision):
            raise ModelError(text, f"names the revision {name.revision}, but --revision is {revision}")
        name = replace(name, revision=revision)
    # A revision becomes a path in the cache. Git allows none of these in a name.
    if not name.revision.isprintable() or {"", ".", ".."} & set(name.revision.split("/")):
        raise ModelError(text, f"the revision {name.revision!r} is not a branch, a tag or a commit")
    return name


def _from_plain(text: str) -> HubName:
    repository, _, tag = text.partition(":")
    # What can only be a path is never sent to the hub.
    if not text or text.startswith((".", "/", "~")) or repository.endswith((".gguf", ".safetensors", ".bin")):
        raise ModelError(text or '""', "missing: no such file or folder")
    try:
        validate_repo_id(repository)
    except errors.HFValidationError:
        raise ModelError(text, "missing: no such file or folder, and not a Hugging Face name") from None
    return HubName(text, repository, tag)


def _from_url(text: str) -> HubName:
    tagged = _TAGGED_URL.fullmatch(text)
    url, tag = tagged.groups() if tagged else (text, "")
    try:
        uri = parse_hf_uri(url.replace("www.huggingface.co/", "huggingface.co/", 1))
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise ModelError(text, f"unsupported: not the URL of a model on Hugging Face. {reason}") from None
    if uri.type != "model":
        raise ModelError(text, f"unsupported: this is the URL of a {uri.type}, not of a model")
    # The hub's page for a repository puts the GGUF that was clicked in the query.
    viewed = parse_qs(url.partition("?")[2].partition("#")[0]).get("show_file_info", [""])[0]
    file = uri.path_in_repo or viewed
    if _PART_OF_A_FOLDER.fullmatch(file):
        file = ""
    if file and tag:
        raise ModelError(text, f"names both {file} and {tag}; give one of them")
    return HubName(text, uri.id, file or tag, uri.revision or MAIN)
