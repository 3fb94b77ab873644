"""Prompts that ask a code model for the text between a prefix and a suffix."""

from octavo.model.tokenizer import Tokenizer
from octavo.server.errors import RequestError

_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
)


def infill_prompt(tokenizer: Tokenizer, prefix: str | list[int], suffix: str) -> str:
    for before, between, after in _SPELLINGS:
        if all(tokenizer.find(marker) is not None for marker in (before, between, after)):
            text = prefix if isinstance(prefix, str) else tokenizer.decode(prefix)
            return before + text + between + suffix + after
    raise RequestError("suffix needs a model with fill-in-the-middle tokens. Leave it out.", "suffix")
