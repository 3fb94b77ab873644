"""The routes. Each reads a body, has `server/protocol` translate it, and sends the reply."""
