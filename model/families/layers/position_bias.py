"""The relative position bias of T5 and MPNet, in which keys at similar distances share a bucket."""

import math

import numpy as np

from octavo.model.weights.tensor import Tensor


def bucketed(table: Tensor, max_distance: int = 128) -> Tensor:
    """Spreads a table of [buckets, heads] into the `position_bias` of attention, which goes by distance.

    The first half of the buckets is for keys up to the query, and the second for later ones. In each, half
    the buckets take one distance each, and the rest grow geometrically up to `max_distance`.
    """
    one_way = table.rows // 2
    exact = one_way // 2
    offsets = np.arange(-max_distance, max_distance + 1)
    distances = np.abs(offsets)
    growth = np.log2(np.maximum(distances, exact) / exact) / math.log2(max_distance / exact)
    far = np.minimum(exact + (growth * (one_way - exact)).astype(int), one_way - 1)
    buckets = np.where(distances < exact, distances, far) + one_way * (offsets > 0)
    return Tensor.from_array(table.name, np.ascontiguousarray(table.values()[buckets].T))
