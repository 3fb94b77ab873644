"""The routes. Each translates its body to an engine request, and the deltas back."""
