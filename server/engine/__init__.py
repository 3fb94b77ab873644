"""The one path by which text is generated: `intake` makes a request, `core` runs it, and deltas come out."""
