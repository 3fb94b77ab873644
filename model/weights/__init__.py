"""Tensors, the checkpoint that names them, and the types in which they are stored."""
