"""The schemas of requests. They need no web framework, so the Python API uses them too."""
