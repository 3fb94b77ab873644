"""The client and the printer that `octavo chat` and `octavo complete` share, and the chat's REPL."""
