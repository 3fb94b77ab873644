"""Padding of sizes, which every memory layout of this back end needs."""

CACHE_LINE = 64  # bytes


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)
