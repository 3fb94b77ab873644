"""The one path by which text is generated: `request_builder` makes a request, `core` runs it, and deltas come out."""
