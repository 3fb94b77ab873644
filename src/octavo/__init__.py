"""Octavo: an OpenAI-compatible LLM server that compiles the model for your CPU."""

from importlib.metadata import version

__version__ = version("octavo")
__all__ = ["__version__"]
