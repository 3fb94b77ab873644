"""The Python API. `octavo` exports what is public here."""
