"""Which of a repository's files make up a model. The same rule serves the hub and the cache."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from octavo.model.formats.adapters import peft, peft_config
from octavo.model.formats.gguf import choice as gguf_choice
from octavo.model.formats.gguf.mmproj import may_have_tower
from octavo.model.formats.huggingface.config import read_config
from octavo.model.formats.huggingface.reader import pickled, shard_names
from octavo.model.formats.huggingface.tower import PROCESSOR_FILES
from octavo.model.formats.huggingface.vocabulary import DEFINITIONS
from octavo.model.hub.names import HubName

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# A model loads without any of these, but answers differently if its repository has one.
OPTIONAL = re.compile(
    r"(generation_config|tokenizer_config|special_tokens_map|added_tokens|chat_template|adapter_config)\.json"
    r"|(modules|sentence_bert_config|[0-9]_(Pooling|Dense|LogitScore)/config)\.json|[0-9]_Dense/model\.safetensors"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)


@dataclass(frozen=True)
class Located:
    path: Path  # a folder, or a GGUF file
    notes: tuple[str, ...] = ()  # what the user should know of how it was chosen
    mmproj: Path | None = None  # a GGUF's vision tower


def gather(name: HubName, files: Collection[str], need: Callable[[str], Path]) -> Located:
    """Calls `need` for each file of the model. That gives the file's place on this machine, or raises."""
    has_safetensors = WEIGHTS in files or INDEX in files
    is_adapter = peft.CONFIG in files and not has_safetensors
    has_only_gguf = not has_safetensors and peft.WEIGHTS not in files and gguf_choice.models(files)
    if name.tag or has_only_gguf:
        return _gather_gguf(name, files, need)
    if is_adapter:
        return _gather_adapter(name, files, need)
    folder = need("config.json").parent
    read_config(folder)  # refuses before the long download
    if not has_safetensors and any(file.startswith("pytorch_model") for file in files):
        raise pickled(name.text)
    is_sharded = INDEX in files and WEIGHTS not in files
    weights = shard_names(need(INDEX)) if is_sharded else [WEIGHTS]
    definition = next((file for file in DEFINITIONS if file in files), DEFINITIONS[0])
    needed = [
        definition,
        *sorted(filter(OPTIONAL.fullmatch, files)),
        *(file for file in PROCESSOR_FILES if file in files),
        *weights,
    ]
    # The weights come last, so that a download that has them all is complete. One that is not there comes
    # first, so that nothing is fetched in vain.
    for file in (*(weight for weight in weights if weight not in files), *needed):
        need(file)
    return Located(folder)


def _gather_adapter(name: HubName, files: Collection[str], need: Callable[[str], Path]) -> Located:
    """Gathers a PEFT adapter, with the tokenizer and the template that training may have saved beside it."""
    config = need(peft.CONFIG)
    peft_config.read_config(config)  # refuses before the download
    if peft.WEIGHTS not in files and peft.PICKLED_WEIGHTS in files:
        raise pickled(name.text)
    definitions = [file for file in DEFINITIONS if file in files]
    for file in (*definitions[:1], *sorted(filter(OPTIONAL.fullmatch, files)), peft.WEIGHTS):
        need(file)
    return Located(config.parent)


def _gather_gguf(name: HubName, files: Collection[str], need: Callable[[str], Path]) -> Located:
    parts = gguf_choice.choose(name.text, name.tag, files)
    first, *_ = [need(part) for part in parts]
    tower = gguf_choice.mmproj_for(parts[0], files) if name.with_mmproj else None
    mmproj = need(tower) if tower and may_have_tower(first) else None
    kind = gguf_choice.weight_type(parts[0])
    if name.tag not in gguf_choice.DEFAULT_TAGS or kind in (gguf_choice.USUAL_TYPE, None):
        return Located(first, mmproj=mmproj)
    note = f"No {gguf_choice.USUAL_TYPE} was found, so this is the nearest type, {kind}. :TYPE picks another."
    return Located(first, (note,), mmproj)
