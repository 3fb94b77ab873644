"""Builds a running model from settings, and builds requests for it."""
