"""The decoders whose every layer is attention and an MLP or experts."""
