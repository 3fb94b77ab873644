"""Records what llama.cpp's own converter writes for each case, so that the tests can write it again.

The converter runs twice: on the case's weights, and on weights whose every element is its own number. The
second run shows where each element goes, however the tensors are reordered, fused or split. A tensor that is
computed from its source, as a norm's 1 + w is, is recorded whole.

It needs torch, transformers and llama.cpp's source:
python -m tests.golden.converted LLAMA_CPP [GROUP [CASE...]]
"""

import json
import logging
import math
import runpy
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

SOURCE = Path(sys.argv[1])
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]

import gguf  # noqa: E402
from conversion.base import ModelBase  # noqa: E402

from tests.golden.cases import GROUPS  # noqa: E402
from tests.support import gguf_files, tiny  # noqa: E402
from tests.support.json_files import write_lines  # noqa: E402
from tests.support.real import PASSAGE  # noqa: E402


def convert(case, conversion, weight):
    """Runs the converter on a case with these weights. Returns the file's settings and tensors."""
    write = ModelBase.write

    def write_with_no_tokenizer(model):
        """The converter knows only published tokenizers, and the tests bring their own."""
        vars(model).update(conversion.attributes, set_vocab=lambda: None)
        write(model)

    with tempfile.TemporaryDirectory() as temporary:
        folder = tiny.write_model(Path(temporary), case, weight=weight)
        tiny.write_sentencepiece(
            folder, PASSAGE
        )  # with none, it cuts some embeddings to tokenizer.json's size
        conversion.prepare(folder)
        path = folder / "out.gguf"
        arguments = ["convert", temporary, "--outfile", str(path), "--outtype", "f32", *conversion.flags]
        with patch.object(sys, "argv", arguments), patch.object(ModelBase, "write", write_with_no_tokenizer):
            runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
        reader = gguf.GGUFReader(path)
        return gguf_files.settings_of(reader), {tensor.name: tensor for tensor in reader.tensors}


def numbered_weights(case):
    """Makes a function like `tiny.weight`, whose elements are their places in `source_elements`."""
    shapes = tiny.families()[case]["shapes"]
    sizes = [math.prod(shape) for shape in shapes.values()]
    assert sum(sizes) <= 2**24, "float32 cannot number so many elements"
    numbers = dict(zip(shapes, np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1])), strict=True))
    return lambda name, shape, case: numbers[name].reshape(shape)


def places_of(tensor, numbered, elements):
    """Finds where each of a tensor's elements is in the source, or None if they are not the source's."""
    numbers = numbered.data.ravel()
    if tensor.tensor_type.name != "F32" or not np.all((numbers >= 0) & (numbers < len(elements))):
        return None
    places = numbers.astype(np.int32)
    return places if np.array_equal(elements[places], tensor.data.ravel()) else None


def record(case, conversion):
    """Returns a conversion's entry in converted.json, and its arrays for converted.npz."""
    settings, tensors = convert(case, conversion, tiny.weight)
    _, numbered = convert(case, conversion, numbered_weights(case))
    elements = gguf_files.source_elements(case)
    entry = {"settings": settings, "moved": {}, "computed": {}}
    places = []
    computed = [np.empty(0, np.uint8)]
    for name, tensor in tensors.items():
        found = places_of(tensor, numbered[name], elements)
        if found is None:
            data = tensor.data.view(np.uint8)
            entry["computed"][name] = tensor.tensor_type.name, data.shape
            computed.append(data.ravel())
        else:
            entry["moved"][name] = tensor.data.shape
            places.append(found)
    # Nearly all the steps from one place to the next are alike, so they compress to almost nothing.
    steps = np.diff(np.concatenate(places), prepend=0).astype(np.int32)
    return entry, {"steps": steps, "bytes": np.concatenate(computed)}


def record_group(group, chosen):
    """Records the chosen cases of a group, or all of them."""
    folder = tiny.GOLDEN / "data" / group
    entries = json.loads((folder / "converted.json").read_text()) if chosen else {}
    arrays = dict(np.load(folder / "converted.npz")) if chosen else {}
    for case in chosen or GROUPS[group]:
        for suffix, conversion in GROUPS[group][case].conversions.items():
            name = f"{case}+{suffix}" if suffix else case
            entries[name], recorded = record(case, conversion)
            arrays |= {f"{name}.{key}": values for key, values in recorded.items()}
            print(f"{name}: {len(recorded['bytes']):,} bytes are recorded whole", flush=True)
    write_lines(folder / "converted.json", entries)
    np.savez_compressed(folder / "converted.npz", **arrays)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for group in sys.argv[2:3] or GROUPS:
        record_group(group, sys.argv[3:])
