"""The kernel of the rotary position embedding."""

from octavo.model.backends.cpu.kernels.kernel import F32Array, I32Array, Kernel


def rotary(
    k: Kernel,
    out: F32Array,
    x: F32Array,
    cos_sin: F32Array,
    positions: I32Array,
    *,
    width: int,
    head_size: int,
    pairs: int,
) -> None:
    """Applies RoPE: rotates elements i and i + pairs of each head, and copies any that follow the pairs.

    Shapes: out and x [rows, width]; cos_sin [context, 2, pairs]; positions [rows].
    Job: one row.
    Loops: heads, then vectors of pairs.
    """
    angles = cos_sin.row(positions[k.job])
    with k.loop(0, width, head_size) as start:
        out_head = out.row(k.job) + start
        x_head = x.row(k.job) + start
        for at, count in k.vectors(pairs):
            cos = k.load(angles + at, count)
            sin = k.load(angles + pairs + at, count)
            x1 = k.load(x_head + at, count)
            x2 = k.load(x_head + pairs + at, count)
            k.store(out_head + at, x1 * cos - x2 * sin, count)
            k.store(out_head + pairs + at, x1 * sin + x2 * cos, count)
        for at, count in k.vectors(head_size - 2 * pairs):
            k.store(out_head + 2 * pairs + at, k.load(x_head + 2 * pairs + at, count), count)
