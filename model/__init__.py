"""Tokens in, logits out. Nothing here knows of requests."""
