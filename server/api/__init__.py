"""OpenAI's HTTP API. Each route translates its body to an engine request, and the deltas back."""
