"""Kernels that carry a state along a sequence.

A job takes one part of one chunk's state through all the chunk's tokens, one at a time. The chunked parallel
forms of these recurrences are not used, since their sums would depend on where a chunk ends.
"""
