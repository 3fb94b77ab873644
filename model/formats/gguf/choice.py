"""Picks the model among the GGUF files of a folder or a repository, by their names alone."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from octavo.model.errors import ModelError
from octavo.model.formats.gguf.container import PART_NAME, is_first_part

USUAL_TYPE = "Q4_K_M"
DEFAULT_TAGS = ("", "latest")  # the second is Ollama's

# From the usual type up through those that are about as accurate or better, and only then down.
_BY_NEARNESS = """
    Q4_K_M Q4_K Q4_K_L Q4_K_XL Q4_K_S IQ4_NL IQ4_XS Q5_K_S Q5_K_M Q5_K Q5_K_L Q5_K_XL Q4_0 Q4_1 Q5_0 Q5_1
    Q6_K Q6_K_L Q6_K_XL Q8_0 Q8_K_XL MXFP4_MOE MXFP4 F16 FP16 BF16 F32 FP32
    Q3_K_XL Q3_K_L Q3_K_M Q3_K IQ3_M Q3_K_S IQ3_S IQ3_XS IQ3_XXS
    Q2_K_XL Q2_K_L Q2_K Q2_K_S IQ2_M IQ2_S IQ2_XS IQ2_XXS Q2_0 TQ2_0 IQ1_M TQ1_0 IQ1_S Q1_0
""".split()  # noqa: SIM905
_TYPE = re.compile(
    rf"(?<![A-Z0-9])({'|'.join(sorted(_BY_NEARNESS, key=len, reverse=True))})(?![A-Z0-9]|_[0-9])"
)
_MMPROJ_TYPES = ("F16", "BF16", "Q8_0", "F32")  # the most wanted first
_DRAFT_HEAD = re.compile(r"(^|/)(mtp|dflash|dspark|eagle3)[-/]")


def models(files: Collection[str]) -> list[str]:
    """Lists the GGUF files that are models, a split one by its first part."""
    named = [file for file in sorted(files) if file.endswith(".gguf") and is_first_part(file)]
    visible = [file for file in named if not _is_mmproj(file) and _is_visible(file)]
    # With nothing for it to accompany, such a file may be a model that only has an odd name.
    return [file for file in visible if not _is_companion(file)] or visible


def weight_type(file: str) -> str | None:
    """Reads the type that a file's name states. It comes last in a name such as model-F16-Q4_0.gguf."""
    stated: list[str] = _TYPE.findall(file.upper())
    return stated[-1] if stated else None


def choose(source: str, tag: str, files: Collection[str]) -> list[str]:
    """Lists the parts of the model that `tag` names: a type, a file or a folder. No tag means the usual."""
    candidates = models(files)
    if not candidates and tag not in files:
        raise ModelError(source, "missing: it has no GGUF model")
    matches = _tagged(tag, candidates, files) if tag else []
    if not matches and tag in DEFAULT_TAGS:
        matches = _nearest(candidates)
    matches = [file for file in matches if not PART_NAME.fullmatch(file)] or matches  # whole, if both
    if len(matches) != 1:
        advice = f"add :TYPE or :FILE to pick one of {', '.join(matches or candidates)}"
        raise ModelError(source, f"missing: no single GGUF file is {tag or 'the default'}; {advice}")
    return parts(matches[0])


def parts(file: str) -> list[str]:
    """Lists all the parts of a split GGUF from any of them, or the one file."""
    split = PART_NAME.fullmatch(file)
    if split is None:
        return [file]
    return [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))] or [file]


def mmproj_for(model: str, files: Collection[str]) -> str | None:
    """Finds the file with a model's vision tower, in its folder or one above it.

    That is one named after the model. Any other counts only if all the models there are the same one.
    """
    folders = PurePosixPath(model).parents
    found = [
        file
        for file in sorted(files)
        if _is_mmproj(file) and _is_visible(file) and PurePosixPath(file).parent in folders
    ]
    named = [file for file in found if _stem(file) and _stem(file) == _stem(model)]
    if not named and len({_stem(file) for file in models(files)}) > 1:
        return None

    def rank(file: str) -> tuple[int, int]:
        kind = weight_type(_name(file))
        return -file.count("/"), _MMPROJ_TYPES.index(kind) if kind in _MMPROJ_TYPES else len(_MMPROJ_TYPES)

    return min(named or found, key=rank, default=None)


def _is_mmproj(file: str) -> bool:
    return file.endswith(".gguf") and "mmproj" in file.lower()


def _is_visible(file: str) -> bool:
    """Tells a file from the hidden ._NAME that macOS leaves beside it on some disks."""
    return not _name(file).startswith(".")


def _stem(file: str) -> str:
    """Reduces a file's name to the model's, without its type, its part or its role."""
    name = _TYPE.sub("", _name(file).upper())
    return re.sub(r"-[0-9]{5}-OF-[0-9]{5}|\.GGUF$|MMPROJ|\b(MODEL|UD|I1)\b|[-_.]", "", name)


def _is_companion(file: str) -> bool:
    """Tells a draft head or an importance matrix. A model made with such a matrix also states its type."""
    is_matrix = "imatrix" in _name(file).lower() and weight_type(_name(file)) is None
    return is_matrix or _DRAFT_HEAD.search(file.lower()) is not None


def _tagged(tag: str, candidates: list[str], files: Collection[str]) -> list[str]:
    if tag in files and tag.endswith(".gguf"):
        return [tag]
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}(-[0-9]{{5}}-of-[0-9]{{5}})?(\.gguf)?$", re.IGNORECASE)
    return (
        [file for file in candidates if ending.search(file)]
        or [file for file in candidates if weight_type(file) == tag.upper()]
        or [file for file in candidates if file.startswith(f"{tag}/")]
    )


def _nearest(candidates: list[str]) -> list[str]:
    """Picks the files of the usual type, or else of the nearest type that there is."""
    if usual := _tagged(USUAL_TYPE, candidates, ()):
        return usual
    offered = {weight_type(file) for file in candidates}
    nearest = next((kind for kind in _BY_NEARNESS if kind in offered), None)
    return [file for file in candidates if weight_type(file) == nearest]


def _name(file: str) -> str:
    return PurePosixPath(file).name
