"""Reads and writes GGUF, llama.cpp's format."""
