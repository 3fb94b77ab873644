"""Decides which tokens each step computes, and in which KV pages. Integers only: it runs with no model."""
