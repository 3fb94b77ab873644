"""Builds LLVM's textual IR from Python, and compiles it in this process."""
