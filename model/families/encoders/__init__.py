"""The models that embed, rerank or classify a whole text."""
