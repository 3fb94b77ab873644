"""Block formats against the gguf package."""

import gguf
import numpy as np
import pytest

from octavo.model.weights.types import WEIGHT_TYPES
from tests.support.tiny import seeded


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_any_bytes_decode_as_in_gguf(name):
    kind = WEIGHT_TYPES[name]
    raw = np.frombuffer(seeded(name).bytes(5 * kind.nbytes(512)), np.uint8).reshape(5, -1)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(kind.decode(raw), gguf.dequantize(raw, gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q4_0"])
def test_encodes_to_the_same_bytes_as_gguf(name):
    values = seeded(name).standard_normal((40, 256)).astype(np.float32)
    values[0] = 0
    values[1] = np.resize([127, -0.5, 0.5, 1.5, -2.5, 0.49999997, -127, 63.5], 256)  # ties, of both kinds
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[name]).view(np.uint8)
    assert np.array_equal(WEIGHT_TYPES[name].encode(values), expected)
