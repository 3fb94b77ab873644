"""What `octavo chat` and `octavo complete` are made of."""
