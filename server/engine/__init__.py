"""The one path by which text is generated: a request goes in, `core` steps it, and deltas come out."""
