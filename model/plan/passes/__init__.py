"""Passes over a plan. Each goes by what the ops declare, so a new op needs no change here."""
