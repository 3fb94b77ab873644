"""The kernels that bring images into a plan, and those that only vision towers need. A job is one row."""

from octavo.model.backends.cpu.kernels.kernel import F32Array, I32Array, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Variable


def image_rows(
    k: Kernel,
    out: F32Array,
    x: F32Array | None,
    images: F32Array,
    is_image: I32Array,
    *,
    width: int,
    adds: bool,
) -> None:
    """Computes out = x for a row of text. For an image's it is `images`, plus x if it `adds`.

    Shapes: out, x and images [rows, width]; is_image [rows], which is 0 or 1.
    Loops: vectors.
    """
    out_row = out.row(k.job)
    image_row = images.row(k.job)
    if x is None:
        _copy(k, out_row, image_row, width)
        return
    x_row = x.row(k.job)
    with k.if_(is_image[k.job].equals(0)):
        _copy(k, out_row, x_row, width)
    with k.if_(is_image[k.job] > 0):
        for at, count in k.vectors(width):
            value = k.load(image_row + at, count)
            k.store(out_row + at, value + k.load(x_row + at, count) if adds else value, count)


def weighted_rows(
    k: Kernel, out: F32Array, x: F32Array, indices: I32Array, weights: F32Array, *, width: int, terms: int
) -> None:
    """Computes out[row] = the sum over i of weights[row, i] * x[indices[row, i]].

    Shapes: out [rows, width]; x [any number of rows, width]; indices and weights [rows, terms].
    Loops: vectors, then terms.
    """
    for at, count in k.vectors(width):
        total = Variable(k.floats(0))
        with k.loop(0, terms) as term:
            weight = (weights.row(k.job) + term).broadcast(k.lanes)
            value = k.load(x.row(indices.row(k.job)[term]) + at, count)
            total.set(k.multiply_add(value, weight, total.get()))
        k.store(out.row(k.job) + at, total.get(), count)


def join_rows(k: Kernel, out: F32Array, x: F32Array, indices: I32Array, *, width: int, terms: int) -> None:
    """Lays the rows x[indices[row]] side by side in out[row].

    Shapes: out [rows, terms * width]; x [any number of rows, width]; indices [rows, terms].
    Loops: terms, then vectors.
    """
    with k.loop(0, terms) as term:
        _copy(k, out.row(k.job) + term * width, x.row(indices.row(k.job)[term]), width)


def join_columns(k: Kernel, out: F32Array, parts: tuple[F32Array, ...], *, width: int) -> None:
    """Lays the parts side by side.

    Shapes: out [rows, parts * width]; each part [rows, width].
    Loops: parts, then vectors.
    """
    for number, part in enumerate(parts):
        _copy(k, out.row(k.job) + number * width, part.row(k.job), width)


def clamp(k: Kernel, out: F32Array, x: F32Array, bounds: F32Array, *, width: int) -> None:
    """Clamps x to the range from bounds[0] to bounds[1]. They are no constants, since each use has its own.

    Shapes: out and x [rows, width]; bounds [2].
    Loops: vectors.
    """
    low = bounds.broadcast(k.lanes)
    high = (bounds + 1).broadcast(k.lanes)
    for at, count in k.vectors(width):
        k.store(out.row(k.job) + at, k.load(x.row(k.job) + at, count).max(low).min(high), count)


def standardize(k: Kernel, out: F32Array, x: F32Array, affine: F32Array, *, width: int) -> None:
    """Computes out = (x - shift) * scale.

    Shapes: out and x [rows, width]; affine [2 * width], the shift and then the scale.
    Loops: vectors.
    """
    for at, count in k.vectors(width):
        shifted = k.load(x.row(k.job) + at, count) - k.load(affine + at, count)
        k.store(out.row(k.job) + at, shifted * k.load(affine + width + at, count), count)


def _copy(k: Kernel, out: Pointer, source: Pointer, size: int) -> None:
    for at, count in k.vectors(size):
        k.store(out + at, k.load(source + at, count), count)
