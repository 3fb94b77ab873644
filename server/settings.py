"""Every setting, declared once. The command line makes a flag and an OCTAVO_* variable of each.

This module imports nothing heavy, so that `--help` is quick.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from octavo.server.errors import SettingsError

T = TypeVar("T")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _setting(default: T, description: str, *, within: tuple[int, int] | None = None) -> T:
    return field(default=default, metadata={"help": description, "within": within})


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _check(settings: Any) -> None:
    for setting in fields(settings):
        value, flag = getattr(settings, setting.name), flag_name(setting.name)
        within = setting.metadata["within"]
        if within and value is not None and not within[0] <= value <= within[1]:
            raise SettingsError(f"{flag} must be from {within[0]:,} to {within[1]:,}, not {value:,}")
        if get_origin(setting.type) is Literal and value not in get_args(setting.type):
            raise SettingsError(f"{flag} must be one of {', '.join(get_args(setting.type))}, not {value!r}")


@dataclass(frozen=True)
class EngineSettings:
    backend: Literal["cpu", "numpy"] = _setting(
        "cpu", "cpu compiles the model for this machine; numpy is the slow reference."
    )
    quantization: Literal["auto", "none", "q8_0", "q4_0"] = _setting(
        "auto",
        "The weights' type. auto makes q8_0 of a float safetensors decoder, and runs the rest as stored.",
    )
    instruction_set: Literal["auto", "avx512-vnni", "avx-vnni", "avx512", "avx2", "neon", "portable"] = (
        _setting("auto", "Of the cpu back end. auto takes the fastest that this CPU has.")
    )
    threads: int | None = _setting(
        None,
        "Threads of the cpu back end. Default: the physical cores that this process may use.",
        within=(1, 1024),
    )
    max_model_len: int | None = _setting(
        None,
        "The most tokens in a prompt and its reply. Default: the model's context, if the KV cache holds it.",
        within=(2, 2**24),
    )
    max_num_seqs: int = _setting(64, "The most sequences that run at once. Others wait.", within=(1, 4096))
    kv_cache_tokens: int | None = _setting(
        None,
        "Tokens that the KV cache holds. Default: up to a quarter of the free memory.",
        within=(16, 2**30),
    )
    kv_cache_dtype: Literal["f32", "f16", "q8"] = _setting(
        "f16", "The KV cache's type. q8 holds 1.8 times the tokens of f16, and costs a little accuracy."
    )
    no_prefix_cache: bool = _setting(False, "Do not reuse the work of prompts that start alike.")
    no_speculation: bool = _setting(False, "Do not draft tokens. The answers are the same either way.")
    tokenizer: str | None = _setting(
        None, "A tokenizer file, or a folder that has one, to use instead of the model's."
    )
    chat_template: str | None = _setting(None, "A Jinja file, or its text, to use instead of the model's.")

    def __post_init__(self) -> None:
        _check(self)


@dataclass(frozen=True)
class HttpSettings:
    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: int = _setting(8000, "The port to listen on. 0 picks a free one.", within=(0, 65535))
    served_model_name: tuple[str, ...] = _setting(
        (), "A name that requests may give as the model; '*' accepts any. Repeatable. Default: MODEL."
    )
    drain_seconds: int = _setting(
        25,
        "How long running requests may go on after SIGTERM or Ctrl-C. Then they get an error.",
        within=(0, 86400),
    )
    keepalive_seconds: int = _setting(
        15,
        "How often a stream gets a comment line, to keep proxies from closing it. 0 sends none.",
        within=(0, 3600),
    )

    def __post_init__(self) -> None:
        _check(self)
