"""The pre-tokenizers of BPE: the regexes that split text into words before any merge.

They go by the names that GGUF files give in `tokenizer.ggml.pre`, and split as llama.cpp does. The exception
is `_split_by_case`, which knows the case of every letter, as the models do. llama.cpp knows only ASCII's.
"""

from typing import NamedTuple

from octavo.model.tokenizer import scripts


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the parts that the one before has left
    ignore_merges: bool = False  # a word that is in the vocabulary becomes that token, whatever the merges
    adds_bos: bool = False  # unless the file says otherwise
    needs_bos: bool = False  # even if the file says otherwise
    byte_level: bool = True  # if not, merges start from characters, and a missing one falls back to its bytes
    adds_space: bool = False  # before a text, and after each added token, unless a space or newline is there
    lowercase: bool = False
    replacements: tuple[tuple[str, str], ...] = ()  # a regex and its replacement, applied before any split


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s+(?!\S)|\s+"
_WHITESPACE = rf"\s*[\r\n]+|{_SPACES}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PUNCTUATION = r"\p{P}\$\+<=>\^~\|"
_ASCII_PUNCTUATION = r"!-/:-@\[-`{-~"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT = r"\p{N}"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_THREE_DIGITS = "[0-9][0-9][0-9]"
_NEWLINES = r"\n+"
_LETTERS = rf"{_WORD_PREFIX}\p{{L}}+"
_LETTERS_AND_MARKS = rf"{_WORD_PREFIX}[\p{{L}}\p{{M}}]+{_CONTRACTION}?"
_HAN_AND_KANA = f"[{scripts.HAN_AND_KANA}]+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


def _leading_digits(digit: str) -> str:
    """Writes a regex for the one or two digits that come before a number's groups of three.

    It looks ahead only from the number's start, so that a long number takes linear time.
    """
    return f"(?<!{digit}){digit}{{1,2}}(?=(?>(?:{digit}{{3}})*)(?!{digit}))"


def _split_by_letters(max_digits: int, letter: str = r"\p{L}", whitespace: str = _WHITESPACE) -> str:
    """Writes a regex in the style of Llama 3 and Qwen2, for which a word is a run of letters."""
    word = rf"{_WORD_PREFIX}[{letter}]+"
    number = rf"\p{{N}}{{1,{max_digits}}}"
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return _any_of(_CONTRACTION, word, number, symbols, whitespace)


def _split_by_case(number: str, suffix: str = "") -> str:
    """Writes a regex in the style of GPT-4o and Tekken, for which a capital letter may start a new word."""
    word = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{suffix}|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{suffix}"
    return _any_of(word, number, rf"{_SYMBOLS}[\r\n/]*", _WHITESPACE)


# Groups of three digits counted from the right: 1234567 is 1, 234 and 567.
_THOUSANDS = _any_of(_leading_digits(_DIGIT), r"\p{N}{3}")
# The same, but the text before a number stays with its first group, for the next regex to split.
_UP_TO_THOUSANDS = rf"\P{{N}}+(?:{_THOUSANDS})?|{_THOUSANDS}"

_LLAMA3 = _split_by_letters(3)
_QWEN2 = _split_by_letters(1)
_TEKKEN = _split_by_case(_DIGIT)
_GPT4O = _split_by_case(_UP_TO_THREE_DIGITS, f"{_CONTRACTION}?")
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_DEEPSEEK_WORD = rf"[{_ASCII_PUNCTUATION}][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
_DEEPSEEK_SYMBOLS = r" ?[\p{P}\p{S}]+"
_DEEPSEEK_V3 = _any_of(_DEEPSEEK_WORD, rf"{_DEEPSEEK_SYMBOLS}[\r\n]*", _WHITESPACE)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", rf"[{scripts.DEEPSEEK_CJK}&&\S]+", _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{scripts.DEEPSEEK_LETTERS}]+",
    rf"\s?[{scripts.DEEPSEEK_PUNCTUATION}]+",
    r"(?<!\s)\s+\z",
    rf"[{scripts.DEEPSEEK_CJK}&&\S]+",
    r"\p{N}+",
)
_SPARK = _any_of(_DEEPSEEK_WORD, _DEEPSEEK_SYMBOLS, r"[\r\n]", _SPACES)
_FLINT = _any_of(_LETTERS_AND_MARKS, rf"{_DEEPSEEK_SYMBOLS}[\r\n]*", _WHITESPACE)
_YOUTU = (
    _any_of(*(f"[{run}]+" for run in scripts.YOUTU_RUNS)),
    _any_of(_LETTERS_AND_MARKS, _DIGIT, rf"{_SYMBOLS}[\r\n/]*", _WHITESPACE),
)
_TINY_AYA = _any_of(_LETTERS_AND_MARKS, _UP_TO_THREE_DIGITS, rf"{_SYMBOLS}[\r\n/]*", _WHITESPACE)
_KIMI_K2 = _any_of(
    f"[{scripts.KIMI_HAN}]+",
    rf"{_WORD_PREFIX}[\p{{L}}&&[^{scripts.KIMI_HAN}]]+{_CONTRACTION}?",
    _UP_TO_THREE_DIGITS,
    rf"{_SYMBOLS}[\r\n]*",
    _WHITESPACE,
)
# The zero-width joiner and non-joiner belong to words, as Persian and the scripts of India need.
_K2_HORIZON = _any_of(
    _CONTRACTION,
    rf"{_WORD_PREFIX}[\p{{L}}\p{{M}}\u200c\u200d]+",
    _UP_TO_THREE_DIGITS,
    rf"{_SYMBOLS}[\r\n]*",
    _WHITESPACE,
)
# Words that single spaces join are one word.
_EXAONE_MOE = _any_of(
    _CONTRACTION,
    rf"{_WORD_PREFIX}\p{{L}}(?:[\p{{L}}\p{{M}}]| \p{{L}})*",
    _DIGIT,
    rf"{_SYMBOLS}[\r\n/]?",
    _WHITESPACE,
)
_SEED_CODER = _any_of(_CONTRACTION, _LETTERS, _DIGIT, _SYMBOLS, _WHITESPACE)
# With no English contractions, so that a Turkish suffix stays whole after its apostrophe.
_UFAKZEKA = _any_of(_LETTERS, _DIGIT, rf"{_SYMBOLS}[\r\n]*", _WHITESPACE)
# A run of spaces is cut into powers of two.
_JAIS2_WHITESPACE = _any_of(
    r"\s*[\r\n]+", *(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 0, -1)), r"\s"
)
_CHAMELEON = (
    "<sentinel:[0-9]+>",
    "IMGIMG[A-I]{1,4}Z",
    r"[\t\n]| {4}| {2}",
    _DIGIT,
    rf"[\p{{P}}{_ASCII_PUNCTUATION}]",
    _GPT2,
)
# A number is cut before each group of three ASCII digits, and nowhere else.
_SUPERBPE_LEAD = _leading_digits("[0-9]")
_SUPERBPE = (r"\p{N}+", f"(?:{_SUPERBPE_LEAD}|[0-9]{{3}}|[^0-9])(?:[^0-9]+|{_SUPERBPE_LEAD})*")
_ZONOS3 = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"

_MARK_SPACES = (" ", "▁")
_BY_LINE = PreTokenizer((_NEWLINES,), byte_level=False, replacements=(_MARK_SPACES,))
# Each line starts with a space, and each space starts a word.
_MMBERT = PreTokenizer(
    (r"\n+|▁[^▁\n]*",),
    byte_level=False,
    replacements=(_MARK_SPACES, (r"\n(?=[^\n▁])", "\n▁")),
    adds_space=True,
)

# The first name of each group is the one that an export writes.
_GROUPS = {
    "gpt-2 phi-2 mpt olmo jais roberta-bpe exaone4 a.x-4.0 gigachat granite-docling jina-de jina-es "
    "jina-v1-en jina-v2-code jina-v2-de jina-v2-es mellum modern-bert trillion": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone mellum2 minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2 falcon-h1 jina-v5-nano midm-2.0": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan bailingmoe bailingmoe2 domyn-edge f2llmv2 grok-2 kormo "
    "llada-moe solar-open": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_split_by_letters(1, r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": PreTokenizer((_GPT4O,)),
    "falcon": PreTokenizer((f"[{_PUNCTUATION}`]+", _GPT2, _THREE_DIGITS)),
    "default": PreTokenizer((f"[{_PUNCTUATION}]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
    "afmoe": PreTokenizer((_UP_TO_THOUSANDS, f"[{scripts.AFMOE_ASIAN}]+", _DEEPSEEK_V3)),
    "bloom gpt3-finnish poro-chat": PreTokenizer((_BLOOM,)),
    "chameleon": PreTokenizer(_CHAMELEON, adds_bos=True),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(
        (_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)
    ),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,)),
    "flint": PreTokenizer((_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _FLINT)),
    "gemma4 granite-embed-multi-311m": _BY_LINE._replace(needs_bos=True),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "granite-embed-multi-97m inkling2": PreTokenizer((_GPT4O,), ignore_merges=True),
    "jais-2": PreTokenizer((_split_by_letters(3, whitespace=_JAIS2_WHITESPACE),)),
    "k2-horizon": PreTokenizer((_K2_HORIZON,)),
    "kimi-k2": PreTokenizer((_KIMI_K2,)),
    "laguna": PreTokenizer((_NEWLINES, _QWEN2)),
    "minicpm5": PreTokenizer((_UP_TO_THREE_DIGITS, _LLAMA3), ignore_merges=True),
    "mmbert": _MMBERT,
    "nemotron-3.5-embed": PreTokenizer(
        (_TEKKEN,), ignore_merges=True, adds_bos=True, replacements=((r"(?<=[\[<])\u200c", ""),)
    ),
    "sarvam-moe domyn-small": _BY_LINE,
    "seed-coder": PreTokenizer((_SEED_CODER,)),
    "soprano": PreTokenizer(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+"), byte_level=False, lowercase=True, replacements=((r"\s+", " "),)
    ),
    "spark2_5": PreTokenizer((_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _SPARK, _DIGIT)),
    "superbpe": PreTokenizer(_SUPERBPE),
    "tekken-num3": PreTokenizer((_split_by_case(_THOUSANDS),), ignore_merges=True, adds_bos=True),
    "tiny_aya cohere2moe": PreTokenizer((_UP_TO_THOUSANDS, _TINY_AYA)),
    "ufakzeka": PreTokenizer((_UFAKZEKA,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "youtu": PreTokenizer(_YOUTU, ignore_merges=True),
    "zonos3": PreTokenizer((_ZONOS3,)),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _GROUPS.items() for name in names.split()}
DISTINCT_PRE_TOKENIZERS = {names.split()[0]: pre_tokenizer for names, pre_tokenizer in _GROUPS.items()}
