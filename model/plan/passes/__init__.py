"""Passes over a plan. Each goes by what the ops declare, and changes no result that a caller reads."""
