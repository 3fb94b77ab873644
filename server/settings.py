"""Every setting, declared once. The command line makes a flag and an OCTAVO_* variable of each.

This module imports nothing heavy, so that `--help` is quick.
"""

import re
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from octavo.server.errors import SettingsError

T = TypeVar("T")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
REVISION_HELP = "The branch, tag or commit of a Hugging Face model. Default: main."
LORA_HELP = "A LoRA adapter to merge into the model: a PEFT folder or repository, or a GGUF file. Repeatable."
ANY_NAME = "*"  # as a served name, it takes the requests for models that are not served
# The settings that describe one model, and would be wrong for any other.
OF_ONE_MODEL = ("revision", "lora", "tokenizer", "chat_template", "reply_format", "draft_model", "mmproj")
# The fields of a request that --sampling-defaults may have.
SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
)


def _setting(
    default: T, description: str, *, within: tuple[float, float] | None = None, secret: bool = False
) -> T:
    """Declares a dataclass field with its help text, and with its inclusive range if it is a number."""
    return field(default=default, repr=not secret, metadata={"help": description, "within": within})


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def check_setting(setting: Field[Any], value: Any, spelling: str) -> None:
    """Raises SettingsError if a value is out of its setting's range, or is not one of its choices."""
    within = setting.metadata["within"]
    if within and value is not None and not within[0] <= value <= within[1]:
        raise SettingsError(f"{spelling} must be from {within[0]:,} to {within[1]:,}, not {value:,}")
    if get_origin(setting.type) is Literal and value not in get_args(setting.type):
        choices = ", ".join(get_args(setting.type))
        raise SettingsError(f"{spelling} must be one of {choices}, not", repr(value))


def _validate(settings: Any) -> None:
    for setting in fields(settings):
        check_setting(setting, getattr(settings, setting.name), flag_name(setting.name))


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """How a model is loaded and run: its back end, its weights' type and its KV cache."""

    backend: Literal["cpu", "numpy", "webgpu"] = _setting(
        "cpu",
        "cpu compiles the model for this machine; webgpu runs it on a GPU; numpy is the slow reference.",
    )
    quantization: Literal["auto", "none", "q8_0", "q4_0"] = _setting(
        "auto",
        "The weights' type. auto makes q8_0 of a float safetensors decoder, may round such an encoder to "
        "16-bit integers, and runs the rest as stored.",
    )
    instruction_set: Literal[
        "auto", "avx512-vnni", "avx-vnni", "avx512", "avx2", "i8mm", "neon", "portable"
    ] = _setting("auto", "The cpu back end's instruction set. auto takes the fastest that this CPU has.")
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
    kv_cache_tokens: int | None = _setting(
        None,
        "Tokens that the KV cache holds. Default: up to a quarter of the free memory.",
        within=(16, 2**30),
    )
    kv_cache_dtype: Literal["auto", "f32", "f16", "q8", "int8"] = _setting(
        "auto",
        "The KV cache's type. q8 and int8 hold 1.8 times the tokens of f16, and cost a little accuracy. "
        "int8 reads long prompts faster, and auto chooses it where it is known to be accurate, or else f16.",
    )
    kv_cache_dir: str | None = _setting(None, "A folder in which the prefix cache outlives the server.")
    kv_cache_dir_mb: int = _setting(10_000, "The most megabytes in that folder.", within=(1, 10**9))
    no_prefix_cache: bool = _setting(False, "Do not reuse the work of prompts that start alike.")
    no_speculation: bool = _setting(
        False, "Turn off speculative decoding. The answers are the same either way."
    )
    draft_model: str | None = _setting(
        None, "A small model with the same vocabulary, which guesses tokens. The answers are the same."
    )
    mmproj: str | None = _setting(
        None, "The GGUF file of the model's vision tower. Default: the one that comes with the model."
    )
    no_vision: bool = _setting(False, "Leave the model's vision tower out, and refuse images.")
    image_max_tokens: int | None = _setting(
        None, "The most tokens for an image. Fewer are faster. Default: the model's own.", within=(1, 16384)
    )
    revision: str | None = _setting(None, REVISION_HELP)
    lora: tuple[str, ...] = _setting((), LORA_HELP)
    tokenizer: str | None = _setting(
        None, "A tokenizer file, or a folder that has one, to use instead of the model's."
    )
    chat_template: str | None = _setting(None, "A Jinja file, or its text, to use instead of the model's.")
    reply_format: Literal[
        "auto",
        "hermes",
        "qwen3-coder",
        "glm",
        "lfm2",
        "mistral",
        "mistral-list",
        "llama3",
        "granite",
        "kimi-k2",
        "gemma4",
        "harmony",
    ] = _setting("auto", "How the model writes tool calls and reasoning. auto finds that from its template.")

    def __post_init__(self) -> None:
        _validate(self)
        if self.backend != "cpu" and self.instruction_set != "auto":
            raise SettingsError("--instruction-set is only for --backend cpu")
        if self.draft_model and self.no_speculation:
            raise SettingsError("--draft-model is for speculative decoding, which --no-speculation turns off")
        if self.kv_cache_dir and self.no_prefix_cache:
            raise SettingsError("--kv-cache-dir keeps the prefix cache, which --no-prefix-cache turns off")
        if self.mmproj and self.why_no_vision:
            raise SettingsError(f"--mmproj is of no use, because {self.why_no_vision}")

    @property
    def why_no_vision(self) -> str:
        """Says why a vision tower is left out, or is empty if it is not."""
        if self.no_vision:
            return "--no-vision leaves the vision tower out"
        return "the webgpu back end runs no vision tower" if self.backend == "webgpu" else ""


@dataclass(frozen=True, kw_only=True)
class EngineSettings(ModelSettings):
    """The model's settings, and the limits with which requests share it."""

    sampling_defaults: str | None = _setting(
        None,
        'What a request that leaves a field out gets, as in {"temperature": 0.2}. Default: the model\'s.',
    )
    max_num_seqs: int = _setting(64, "The most sequences that run at once. Others wait.", within=(1, 4096))
    max_n: int = _setting(128, "The most choices for one prompt.", within=(1, 4096))
    max_prompts: int = _setting(2048, "The most inputs, or prompts times n, in a request.", within=(1, 10**6))
    max_prompt_tokens: int = _setting(
        4_000_000, "The most tokens in all the prompts or inputs of a request.", within=(1, 10**12)
    )
    truncate_inputs: bool = _setting(
        False, "Cut long inputs of embeddings, reranking and classification, instead of refusing them."
    )
    max_stops: int = _setting(64, "The most stop strings in a request.", within=(0, 4096))
    max_stop_chars: int = _setting(1024, "The longest stop string.", within=(1, 10**6))
    max_schema_chars: int = _setting(200_000, "The longest schema or grammar.", within=(1, 10**7))
    max_grammar_seconds: int = _setting(
        10, "How long a request's grammar may take to compile.", within=(1, 3600)
    )
    max_grammar_mb: int = _setting(
        200, "The most megabytes that a request's grammar may take.", within=(16, 10**6)
    )
    max_template_seconds: int = _setting(
        3, "How long the chat template may compute for a request.", within=(1, 3600)
    )
    allowed_media_domains: tuple[str, ...] = _setting(
        (), "A host, or a host:port, from which images' URLs may be fetched. Repeatable. Default: none."
    )
    max_images: int = _setting(100, "The most images in a request.", within=(0, 10**4))
    # Above this range, Pillow itself takes an image for a decompression bomb.
    max_image_pixels: int = _setting(8192 * 8192, "The most pixels in an image.", within=(1, 89_000_000))
    max_image_bytes: int = _setting(
        32 << 20, "The most bytes in all the image files of a request.", within=(1, 10**12)
    )
    max_image_fetch_seconds: int = _setting(
        20, "How long it may take to fetch all the images of a request.", within=(1, 3600)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.media_hosts

    @property
    def media_hosts(self) -> set[tuple[str, int | None]]:
        """The hosts in --allowed-media-domains, each with its port, or with None if any port will do."""
        hosts = set()
        for entry in " ".join(self.allowed_media_domains).replace(",", " ").lower().split():
            if not (match := re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-f:.]+)\])(?::([0-9]{1,5}))?", entry)):
                fault = "--allowed-media-domains must be like example.com or example.com:8443, not"
                raise SettingsError(fault, repr(entry))
            name, address, port = match.groups()
            hosts.add((name or address, int(port) if port else None))
        return hosts


@dataclass(frozen=True)
class ModelSpec:
    """One of a server's models: where it is, how it is run, and what requests call it."""

    source: str  # a Hugging Face name, a folder or a model file
    settings: EngineSettings = field(default_factory=EngineSettings)
    names: tuple[str, ...] = ()  # as in --served-model-name: none means its own, and "*" takes any other


@dataclass(frozen=True, kw_only=True)
class RegistrySettings:
    """Which other models a server may load, and when it unloads one."""

    on_demand: bool = _setting(
        False, "Also serve any model in the Hugging Face cache, and load it at its first request."
    )
    models_dir: tuple[str, ...] = _setting(
        (), "A folder of models, each of which is loaded at its first request. Repeatable."
    )
    idle_seconds: int | None = _setting(
        None, "Unload a model that has had no request for this long. Default: never.", within=(0, 10**9)
    )
    max_memory_mb: int | None = _setting(
        None,
        "The most megabytes for the weights and caches of all models. Default: the free memory.",
        within=(1, 10**9),
    )

    def __post_init__(self) -> None:
        _validate(self)

    @property
    def loads_on_demand(self) -> bool:
        return self.on_demand or bool(self.models_dir)

    @property
    def default_models(self) -> list[str]:
        """The models to start with if none is named. A server that loads them on demand needs none."""
        return [] if self.loads_on_demand else [DEFAULT_MODEL]


@dataclass(frozen=True, kw_only=True)
class ShardSettings:
    """How one model is spread over several processes, by tensor parallelism and pipeline parallelism."""

    tensor_parallel_size: int = _setting(
        1, "Ranks that share each layer, by heads and columns.", within=(1, 1024)
    )
    pipeline_parallel_size: int = _setting(
        1, "Stages that each have some layers. It suits slow networks.", within=(1, 1024)
    )
    rank_timeout_seconds: int = _setting(
        8, "How long a rank may be silent before all exit.", within=(1, 86400)
    )

    def __post_init__(self) -> None:
        _validate(self)


@dataclass(frozen=True, kw_only=True)
class NameSettings:
    """What requests call the first model."""

    served_model_name: tuple[str, ...] = _setting(
        (), "A name that requests may give as the model; '*' accepts any. Repeatable. Default: MODEL."
    )


@dataclass(frozen=True, kw_only=True)
class AppSettings(NameSettings):
    """The HTTP application's settings, whether `octavo serve` hosts it or another program does."""

    keepalive_seconds: int = _setting(
        15,
        "How often a stream gets a comment line, to keep proxies from closing it. 0 sends none.",
        within=(0, 3600),
    )
    api_key: tuple[str, ...] = _setting(
        (), "A key that requests must bear. Repeatable. The variable keeps it out of ps.", secret=True
    )
    allowed_origin: tuple[str, ...] = _setting(
        (), "A site whose pages may call the API, such as https://example.com; '*' for any. Repeatable."
    )
    allowed_host: tuple[str, ...] = _setting(
        (), "A name that a reverse proxy passes on as the Host; '*' for any. Repeatable."
    )
    max_body_bytes: int = _setting(16 << 20, "The largest request body.", within=(1, 2**32))
    max_json_depth: int = _setting(128, "How deep a body's arrays and objects may nest.", within=(4, 200))
    max_json_values: int = _setting(
        500_000, "The most values in a body. An array or object is 10.", within=(100, 10**9)
    )
    max_reply_logprobs: int = _setting(
        1_000_000, "The most log-probabilities in a reply that is not streamed.", within=(1, 10**10)
    )
    max_reply_bytes: int = _setting(
        64 << 20, "The most text in a reply that is not streamed, or echoed in any.", within=(1, 10**12)
    )
    max_waiting_requests: int = _setting(
        1024, "The most requests that wait. Others get a 429.", within=(0, 10**6)
    )
    response_store_bytes: int = _setting(
        128 << 20,
        "The most memory for the stored responses of /v1/responses. 0 stores none.",
        within=(0, 10**12),
    )
    response_store_seconds: int = _setting(86400, "How long a stored response is kept.", within=(1, 10**9))
    stall_seconds: int = _setting(
        60, "How long one step may take before /health says 503.", within=(1, 86400)
    )

    def __post_init__(self) -> None:
        _validate(self)
        if not all(re.fullmatch("[!-~]+", key) for key in self.api_key):
            raise SettingsError("--api-key must not be empty, and must be ASCII with no spaces")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/*,?#@]+", origin):
                raise SettingsError(
                    "--allowed-origin must be like https://example.com, or '*', not", repr(origin)
                )
        for host in self.allowed_host:
            if not re.fullmatch(r"\*|[^\s/*,?#@]+", host):
                raise SettingsError("--allowed-host must be like example.com, or '*', not", repr(host))

    @property
    def origins(self) -> list[str]:
        """The allowed origins as browsers send them: in lower case, with no slash or default port."""
        origins = (origin.lower().removesuffix("/") for origin in self.allowed_origin)
        return [origin.removesuffix(":443" if origin.startswith("https:") else ":80") for origin in origins]


@dataclass(frozen=True, kw_only=True)
class ListenerSettings:
    """The settings of the listening socket and the log, which only `octavo serve` owns."""

    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: int = _setting(8000, "The port to listen on. 0 picks a free one.", within=(0, 65535))
    drain_seconds: int = _setting(
        25,
        "How long running requests may go on after SIGTERM or Ctrl-C. Then they get an error.",
        within=(0, 86400),
    )
    ssl_certfile: str | None = _setting(None, "A PEM certificate chain, to serve HTTPS.")
    ssl_keyfile: str | None = _setting(None, "The certificate's private key, unless it is in the same file.")
    client_timeout_seconds: int = _setting(
        60, "How long a client may stall, in sending or in reading, before it is dropped.", within=(1, 86400)
    )
    log_format: Literal["text", "json"] = _setting(
        "text", "The format of the log, which is on standard error."
    )
    log_level: Literal["debug", "info", "warning", "error"] = _setting(
        "info", "info has a line for each request, and debug also for health checks and metrics."
    )


@dataclass(frozen=True, kw_only=True)
class HttpSettings(AppSettings, ListenerSettings):
    """All the HTTP settings of `octavo serve`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ssl_keyfile and not self.ssl_certfile:
            raise SettingsError("--ssl-keyfile needs --ssl-certfile")


@dataclass(frozen=True, kw_only=True)
class ReplySettings:
    """The sampling flags of `chat` and `complete`. What is not given takes the model's own default."""

    max_tokens: int | None = _setting(
        None,
        "The longest reply. Default: 256 for complete, and the rest of the context for chat.",
        within=(1, 2**24),
    )
    temperature: float | None = _setting(
        None, "0 always takes the likeliest token. Default for chat: 0.7.", within=(0, 100)
    )
    top_p: float | None = _setting(None, "Keep the likeliest tokens that add up to this.", within=(0, 1))
    top_k: int | None = _setting(None, "Keep this many of the likeliest tokens.", within=(0, 2**24))
    min_p: float | None = _setting(
        None, "Keep tokens at least this share as likely as the best.", within=(0, 1)
    )
    repetition_penalty: float | None = _setting(None, "Above 1 discourages repeats.", within=(0.01, 100))
    seed: int | None = _setting(None, "Makes sampling reproducible.")
    stop: tuple[str, ...] = _setting((), "A text that ends the reply. Repeatable.")
    json_schema: str | None = _setting(None, "A JSON schema that the reply must match, or a file of one.")

    def __post_init__(self) -> None:
        _validate(self)
