"""Reads the older formats: GGML, llama2.c's and Jlama's."""
