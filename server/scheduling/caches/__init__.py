"""The managers of the full, window and recurrent caches, and their prefix cache in memory and on disk."""
