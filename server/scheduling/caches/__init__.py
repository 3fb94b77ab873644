"""The managers of the KV cache and its prefix cache, in memory and on disk."""
