"""The gated delta rule.

A column of a head's state depends on no other. So the state lies in tiles of a few vectors' columns, each of
which stays in the L1 cache while a block of tokens passes. A lane is one column, summed in the order of the
key's elements.
"""

from collections.abc import Sequence
from typing import NamedTuple

from octavo.model.backends.cpu.kernels.kernel import ByteArray, F32Array, I32Array, Kernel
from octavo.model.backends.cpu.kernels.recurrent.runs import each_run
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32

_BLOCK_ROWS = 32  # a multiple of every vector's lanes
_PREFETCH_ROWS = 4


class DeltaHeads(NamedTuple):
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int


class _Block(NamedTuple):
    """One head's inputs for up to _BLOCK_ROWS tokens, on the stack."""

    queries: Pointer  # [rows, key size], scaled
    keys: Pointer  # [rows + 1, key size], scaled; the row after the last is zeros
    decays: Pointer  # [rows]
    betas: Pointer  # [rows]


def gated_delta_rule(
    k: Kernel,
    out: F32Array,
    qkv: F32Array,
    alpha: F32Array,
    beta: F32Array,
    gate_weights: F32Array,
    states: ByteArray,
    runs: I32Array,
    first_runs: I32Array,
    *,
    heads: DeltaHeads,
    eps: float,
) -> None:
    """Takes a head's state through a chunk's tokens, and reads it with each token's query.

    Shapes: out [rows, value heads, value size]; qkv [rows, q and k and v]; alpha and beta [rows, value
        heads]; gate_weights [2, value heads], the decay rates and then alpha's biases; a state [value heads,
        tiles, key size, the tile's columns].
    Job: one value head of one chunk.
    Loops: runs, blocks of rows, tiles, rows, the key's elements.
    """
    key_heads, key_size, value_heads, value_size = heads
    chunk = k.job // value_heads
    head = k.job % value_heads
    q_start = head % key_heads * key_size
    k_start = q_start + key_heads * key_size
    v_start = head * value_size + 2 * key_heads * key_size
    sizes = (_BLOCK_ROWS * key_size, (_BLOCK_ROWS + 1) * key_size, _BLOCK_ROWS, _BLOCK_ROWS)
    block = _Block(*(k.scratch(F32, size) for size in sizes))
    head_floats = key_size * value_size

    with (
        each_run(k, states, runs, first_runs, chunk, head * head_floats, head_floats) as run,
        k.loop(run.first, run.stop, _BLOCK_ROWS) as first,
    ):
        num_rows = (run.stop - first).min(_BLOCK_ROWS)
        for at, count in k.vectors(_BLOCK_ROWS):
            k.store(block.decays + at, k.floats(0), count)
            k.store(block.betas + at, k.floats(0), count)
        with k.loop(0, num_rows) as row:
            inputs = qkv.row(first + row)
            upcoming = qkv.row(first + row + _PREFETCH_ROWS)
            for at, _ in k.vectors(key_size):
                (upcoming + q_start + at).prefetch()
                (upcoming + k_start + at).prefetch()
            _scale_to_length(
                k, block.queries + row * key_size, inputs + q_start, key_size, eps, key_size**-0.5
            )
            _scale_to_length(k, block.keys + row * key_size, inputs + k_start, key_size, eps, 1)
            (block.decays + row).store(alpha.row(first + row)[head])
            (block.betas + row).store(beta.row(first + row)[head])
        for at, count in k.vectors(key_size):
            k.store(block.keys + num_rows * key_size + at, k.floats(0), count)
        _apply_gates(k, block, num_rows, gate_weights[head], gate_weights[head + value_heads])

        for column, columns in k.spans(value_size, _tile_vectors(k) * k.lanes):
            tile = _Tile(k, run.state + column * key_size, key_size, columns)
            tile.recall(block.keys)
            with k.loop(0, num_rows) as row:
                target = out.row(first + row) + head * value_size + column
                tile.prefetch(qkv.row(first + row + 1) + v_start + column)
                tile.prefetch(target)
                tile.update(block, row, qkv.row(first + row) + v_start + column, target)


def _tile_vectors(k: Kernel) -> int:
    """Chooses a tile's width. Each of its vectors needs three registers: two sums and the correction."""
    return 4 if k.isa.accumulators >= 16 else 2


def _scale_to_length(k: Kernel, out: Pointer, x: Pointer, size: int, eps: float, length: float) -> None:
    squares = Variable(k.floats(0))
    for at, count in k.vectors(size):
        value = k.load(x + at, count)
        squares.set(k.multiply_add(value, value, squares.get()))
    factor = k.floats(length) / k.sqrt(squares.get().sum() + eps)
    for at, count in k.vectors(size):
        k.store(out + at, k.load(x + at, count) * factor, count)


def _apply_gates(k: Kernel, block: _Block, num_rows: Value, decay_rate: Value, alpha_bias: Value) -> None:
    """Turns the block's alphas into decays, and its betas into their sigmoids. A lane is one token."""
    with k.loop(0, num_rows, k.lanes) as row:
        time_steps = k.softplus((block.decays + row).load(k.lanes) + alpha_bias.splat(k.lanes))
        (block.decays + row).store(k.exp(time_steps * decay_rate.splat(k.lanes)))
        (block.betas + row).store(k.sigmoid((block.betas + row).load(k.lanes)))


class _Tile:
    """Some columns of a head's state, [key size, columns], and what they recall for the next token's key."""

    def __init__(self, k: Kernel, state: Pointer, key_size: int, columns: int) -> None:
        self._k = k
        self._state = state
        self._key_size = key_size
        self._columns = columns
        self._vectors = [(at, min(k.lanes, columns - at)) for at in range(0, columns, k.lanes)]
        self._recalled = self._zero_sums()

    def recall(self, key: Pointer) -> None:
        """Computes key @ state for a block's first token."""
        k = self._k
        with k.loop(0, self._key_size) as element:
            state_row = self._state + element * self._columns
            self._prefetch_next_tile(element)
            self._accumulate(self._recalled, self._load(state_row), key + element)

    def update(self, block: _Block, row: Value, value: Pointer, out: Pointer) -> None:
        """Writes one token into the state and reads its output. The same pass recalls for the next token."""
        k = self._k
        query = block.queries + row * self._key_size
        key = block.keys + row * self._key_size
        decay = (block.decays + row).broadcast(k.lanes)
        beta = (block.betas + row).broadcast(k.lanes)
        pairs = zip(self._load(value), self._recalled, strict=True)
        corrections = [(wanted - recalled.get() * decay) * beta for wanted, recalled in pairs]
        for recalled in self._recalled:
            recalled.set(0.0)
        outputs = self._zero_sums()
        with k.loop(0, self._key_size) as element:
            state_row = self._state + element * self._columns
            self._prefetch_next_tile(element + self._key_size)
            key_element = (key + element).broadcast(k.lanes)
            updated = [
                k.multiply_add(key_element, correction, old * decay)
                for old, correction in zip(self._load(state_row), corrections, strict=True)
            ]
            self._store(state_row, updated)
            self._accumulate(outputs, updated, query + element)
            self._accumulate(self._recalled, updated, key + self._key_size + element)
        self._store(out, [total.get() for total in outputs])

    def prefetch(self, row: Pointer) -> None:
        for at in range(0, self._columns, 16):
            (row + at).prefetch()

    def _prefetch_next_tile(self, half_row: Value) -> None:
        """Asks for half a row of the next tile, so that one token's two passes fetch it all."""
        half = self._columns // 2
        for at in range(0, half, 16):
            (self._state + half_row * half + (self._key_size * self._columns + at)).prefetch()

    def _zero_sums(self) -> list[Variable]:
        return [Variable(self._k.floats(0)) for _ in self._vectors]

    def _accumulate(self, sums: Sequence[Variable], values: Sequence[Value], factor: Pointer) -> None:
        broadcast = factor.broadcast(self._k.lanes)
        for total, value in zip(sums, values, strict=True):
            total.set(self._k.multiply_add(value, broadcast, total.get()))

    def _load(self, row: Pointer) -> list[Value]:
        return [self._k.load(row + at, count) for at, count in self._vectors]

    def _store(self, row: Pointer, values: Sequence[Value]) -> None:
        for (at, count), value in zip(self._vectors, values, strict=True):
            self._k.store(row + at, value, count)
