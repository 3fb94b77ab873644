"""Constrained decoding for structured output and tools, with llguidance, which runs in worker processes.

llguidance cannot be interrupted, and a short grammar can keep it busy for ever or fill the memory: while it
compiles, or at any later token. So every grammar is first compiled in a worker, and only simple JSON
schemas then run in the server (`local`).

In the server, `rules` makes grammars of a request's fields, `matcher` follows a request's replies, and
`workers` starts the processes. In those, `fork_server` makes workers, `worker` keeps to the limits, and
`parser` drives llguidance. The two sides exchange `messages` over a `channel`.

This module imports nothing, so that a worker loads neither NumPy nor the server.
"""
