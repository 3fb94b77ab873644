"""The softmax of attention: an online softmax, as in FlashAttention, over one block of keys at a time.

A state is what one query has from some keys: the highest score, the sum of the probs, and the sum of
prob * value. A prob is exp(score - highest score), so nothing is normalized until the end. Each block's state
is made by itself, and then merged into the query's accumulator, which is a state too.
"""

import math

from octavo.model.backends.cpu.alignment import round_up
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32

# The floats of a state. The weighted values, [head size], start on a cache line of their own.
MAX_SCORE = 0
PROB_SUM = 1
WEIGHTED_VALUES = 16

LOWEST_SCORE = -3e38  # finite, since it is subtracted from -inf


def state_words(head_size: int) -> int:
    return WEIGHTED_VALUES + round_up(head_size, 16)


def clear_state(k: Kernel, state: Pointer, head_size: int, sink: Value | None) -> None:
    """Writes the state of a query that has seen no key. A sink is the score of a key whose value is zeros."""
    (state + MAX_SCORE).store(k.constant(F32, LOWEST_SCORE) if sink is None else sink.max(LOWEST_SCORE))
    (state + PROB_SUM).store(k.constant(F32, 0 if sink is None else 1))
    for at in range(0, head_size, k.lanes):
        (state + WEIGHTED_VALUES + at).store(k.floats(0))


def cap_and_mask(
    k: Kernel,
    scores: Pointer,
    num_keys: Value,
    first_visible: Value,
    last_visible: Value,
    softcap: float | None,
) -> None:
    """Applies any soft cap to one query's scores, and sets those outside the visible range to -inf."""
    if softcap:
        with k.loop(0, num_keys, k.lanes) as at:
            (scores + at).store(k.tanh((scores + at).load(k.lanes) * (1 / softcap)) * softcap)

    needs_mask = (first_visible > 0) | (last_visible + 1 < (num_keys + k.lanes - 1 & -k.lanes))
    with k.if_(needs_mask), k.loop(0, num_keys, k.lanes) as at:
        keys = k.arange(at)
        is_from_first = keys >= first_visible.to(I32).splat(k.lanes)
        is_up_to_last = keys <= last_visible.to(I32).splat(k.lanes)
        is_visible = is_from_first & is_up_to_last
        (scores + at).store((scores + at).load(k.lanes).where(is_visible, -math.inf))


def block_softmax(
    k: Kernel,
    state: Pointer,
    scores: Pointer,
    num_keys: Value,
    first_visible: Value,
    last_visible: Value,
    softcap: float | None,
) -> None:
    """Turns one query's scores for a block into probs, in place, and puts their maximum and sum in `state`.

    Shapes: scores [num_keys], padded to whole vectors. Keys outside the visible range get a prob of zero.
    Loops: a pass over the vectors for each of the soft cap, the mask, the maximum and the exponentials.
    """
    cap_and_mask(k, scores, num_keys, first_visible, last_visible, softcap)
    maxima = Variable(k.floats(LOWEST_SCORE))
    sums = Variable(k.floats(0))
    with k.loop(0, num_keys, k.lanes) as at:
        maxima.set(maxima.get().max((scores + at).load(k.lanes)))
    max_score = maxima.get().reduce_lanes(Value.max)
    with k.loop(0, num_keys, k.lanes) as at:
        probs = k.bounded_exp((scores + at).load(k.lanes) - max_score)
        (scores + at).store(probs)
        sums.set(sums.get() + probs)
    (state + MAX_SCORE).store(max_score.lane())
    (state + PROB_SUM).store(sums.get().sum().lane())


def merge_state(k: Kernel, accumulator: Pointer, state: Pointer, head_size: int) -> None:
    """Adds a state to an accumulator, with both rescaled to the higher maximum.

    A state that saw no key changes no bit of the accumulator.
    """
    old_max = (accumulator + MAX_SCORE).broadcast(k.lanes)
    new_max = (state + MAX_SCORE).broadcast(k.lanes)
    max_score = old_max.max(new_max)
    # One exponential serves both: the old maximum goes in the first lane, and the new one in the others.
    factors = k.bounded_exp(old_max.shuffle([0] + [k.lanes] * (k.lanes - 1), new_max) - max_score)
    old_factor = factors.shuffle([0] * k.lanes)
    new_factor = factors.shuffle([1] * k.lanes)
    (accumulator + MAX_SCORE).store(max_score.lane())
    prob_sum = accumulator[PROB_SUM] * old_factor.lane() + state[PROB_SUM] * new_factor.lane()
    (accumulator + PROB_SUM).store(prob_sum)
    for at in range(WEIGHTED_VALUES, WEIGHTED_VALUES + head_size, k.lanes):
        new = (state + at).load(k.lanes)
        old = (accumulator + at).load(k.lanes)
        (accumulator + at).store(k.multiply_add(new, new_factor, old * old_factor))


def normalize(k: Kernel, accumulator: Pointer, out: Pointer, head_size: int) -> None:
    """Writes a head's output: the weighted values, divided by the sum of the probs."""
    for at, count in k.vectors(head_size):
        target = out + at
        weighted_values = (accumulator + WEIGHTED_VALUES + at).load(k.lanes)
        k.store(target, weighted_values / (accumulator + PROB_SUM).broadcast(k.lanes), count)
