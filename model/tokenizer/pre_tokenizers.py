"""The pre-tokenizers of byte-level BPE: the regexes that split text into words before any merge.

They go by the names that GGUF files give in `tokenizer.ggml.pre`.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the parts that the one before has left
    ignore_merges: bool = False  # a word that is in the vocabulary becomes that token, whatever the merges
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PUNCTUATION = r"\p{P}\$\+<=>\^~\|"
_THREE_DIGITS = "[0-9][0-9][0-9]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _split_by_letters(max_digits: int, letter: str = r"\p{L}") -> str:
    """Writes a regex in the style of Llama 3 and Qwen2, for which a word is a run of letters."""
    word = rf"{_WORD_PREFIX}[{letter}]+"
    number = rf"\p{{N}}{{1,{max_digits}}}"
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{word}|{number}|{symbols}|{_WHITESPACE}"


def _split_by_case(max_digits: int, suffix: str = "") -> str:
    """Writes a regex in the style of GPT-4o and Tekken, for which a capital letter may start a new word."""
    word = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{suffix}|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{suffix}"
    number = rf"\p{{N}}{{1,{max_digits}}}"
    symbols = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return f"{word}|{number}|{symbols}|{_WHITESPACE}"


PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 mpt olmo jais roberta-bpe exaone4": PreTokenizer((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(
            (_split_by_letters(3),), ignore_merges=True, adds_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_split_by_letters(3),)),
        "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan": PreTokenizer((_split_by_letters(1),)),
        "qwen35": PreTokenizer((_split_by_letters(1, r"\p{L}\p{M}"),)),
        "tekken": PreTokenizer((_split_by_case(1),), ignore_merges=True, adds_bos=True),
        "gpt-4o llama4": PreTokenizer((_split_by_case(3, f"{_CONTRACTION}?"),)),
        "falcon": PreTokenizer((f"[{_PUNCTUATION}`]+", _GPT2, _THREE_DIGITS)),
        "default": PreTokenizer((f"[{_PUNCTUATION}]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
    }.items()
    for name in names.split()
}
