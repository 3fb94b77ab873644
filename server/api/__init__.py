"""The HTTP server. It carries requests and replies, whose formats `server/protocol` defines."""
