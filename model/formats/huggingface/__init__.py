"""Reads a folder as transformers and sentence-transformers save it."""
