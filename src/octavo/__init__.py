"""Octavo: an OpenAI-compatible LLM server that compiles the model for your CPU.

The names in `__all__` are the public Python API. Everything under `octavo.server` and `octavo.model` is
private, and may change in any release.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from octavo.model.errors import ModelError
    from octavo.server.decoding.sampling.params import SamplingParams
    from octavo.server.engine.request import Usage
    from octavo.server.errors import RequestError, SettingsError
    from octavo.server.library.application import Application, create_app
    from octavo.server.library.llm import LLM
    from octavo.server.library.results import Logprob, Output, Result, ToolCall

    __version__: str

__all__ = [
    "LLM",
    "Application",
    "Logprob",
    "ModelError",
    "Output",
    "RequestError",
    "Result",
    "SamplingParams",
    "SettingsError",
    "ToolCall",
    "Usage",
    "__version__",
    "create_app",
]

# Each name is imported at its first use. So the command line, which comes through here too, starts quickly,
# and a program that uses only `LLM` loads no web framework.
_EXPORTS_BY_MODULE = {
    "model.errors": ("ModelError",),
    "server.decoding.sampling.params": ("SamplingParams",),
    "server.engine.request": ("Usage",),
    "server.errors": ("RequestError", "SettingsError"),
    "server.library.application": ("Application", "create_app"),
    "server.library.llm": ("LLM",),
    "server.library.results": ("Logprob", "Output", "Result", "ToolCall"),
}

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "__version__":
            return import_module("importlib.metadata").version("octavo")
        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"octavo.{module}"), name)
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
