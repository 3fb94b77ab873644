"""How byte-level BPE splits text into words before it merges, under the names that GGUF files use."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the last one left
    whole_pieces: bool = False  # a word that is itself a token is not merged up to
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PUNCTUATION, _THREE_DIGITS = r"\p{P}\$\+<=>\^~\|", "[0-9][0-9][0-9]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: int, letter: str = r"\p{L}") -> str:
    return (
        rf"{_CONTRACTION}|{_LEAD}[{letter}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _by_case(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mpt olmo jais roberta-bpe exaone4": Splitting((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone": Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting((_by_letters(3),), True, True),
        "dbrx smaug-bpe chatglm-bpe": Splitting((_by_letters(3),)),
        "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan": Splitting((_by_letters(1),)),
        "qwen35": Splitting((_by_letters(1, r"\p{L}\p{M}"),)),
        "tekken": Splitting((_by_case(1),), True, True),
        "gpt-4o llama4": Splitting((_by_case(3, f"{_CONTRACTION}?"),)),
        "falcon": Splitting((f"[{_PUNCTUATION}`]+", _GPT2, _THREE_DIGITS)),
        "default": Splitting((f"[{_PUNCTUATION}]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
    }.items()
    for name in names.split()
}
