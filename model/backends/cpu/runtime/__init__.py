"""Runs a compiled program: its memory, its inputs, the dispatch loop and the threads."""
