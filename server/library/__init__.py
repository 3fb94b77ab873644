"""The way in for Python programs. `octavo` exports what is public here."""
