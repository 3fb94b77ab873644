"""Fill-in-the-middle (FIM) prompts, which ask a code model for the text between a prefix and a suffix."""

from octavo.model.tokenizer import Tokenizer
from octavo.server.errors import RequestError

# The tokens that come before the prefix, before the suffix, and before the middle that the model writes.
_FIM_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
)


def infill_prompt(tokenizer: Tokenizer, prefix: str | list[int], suffix: str) -> str:
    """Builds the prompt in prefix-suffix-middle order, with whichever FIM tokens the vocabulary has."""
    for markers in _FIM_TOKENS:
        if all(tokenizer.added_token_id(marker) is not None for marker in markers):
            fim_prefix, fim_suffix, fim_middle = markers
            prefix_text = prefix if isinstance(prefix, str) else tokenizer.decode(prefix)
            return fim_prefix + prefix_text + fim_suffix + suffix + fim_middle
    raise RequestError("suffix needs a model with fill-in-the-middle tokens. Leave it out.", "suffix")
