"""Runs one model on several processes over MPI, with tensor or pipeline parallelism."""
