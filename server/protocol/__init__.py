"""The wire protocols: each body's schema, its translation into an engine request, and the reply's JSON.

Nothing here imports a web framework, so the Python API checks its arguments with the same schemas.
"""
