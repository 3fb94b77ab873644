"""Writes a small random model as llama.cpp's converter did, from what golden/converted.py recorded."""

import math
from functools import cache

import gguf
import numpy as np

from tests.golden.cases import CASES
from tests.support import tiny

AS_OCTAVO_0_1 = {"general.name": "tiny", "general.quantization_version": 2}  # its only general keys


@cache
def converted():
    """By CASE, or by CASE+NAME for a named conversion. A caller must not change them."""
    return tiny.records("converted.json")


def case_of(conversion):
    return conversion.partition("+")[0]


def settings_of(reader):
    """A file's architecture, and the keys under its name."""
    architecture = reader.fields["general.architecture"].contents()
    keys = [key for key in reader.fields if key.startswith(f"{architecture}.")]
    return {"general.architecture": architecture} | {key: reader.fields[key].contents() for key in keys}


def source_elements(case):
    """The elements of all a case's weights, end to end."""
    shapes = tiny.families()[case]["shapes"]
    return np.concatenate([tiny.weight(name, shape, case).ravel() for name, shape in shapes.items()])


def converted_tensors(conversion):
    """The data and the type of each tensor that the converter wrote.

    Most are made of the source's elements, and the record says which. It holds the others whole.
    """
    case = case_of(conversion)
    record = converted()[conversion]
    with np.load(tiny.data_folder(case) / "converted.npz") as arrays:
        moved = source_elements(case)[np.cumsum(arrays[f"{conversion}.steps"])]
        computed = arrays[f"{conversion}.bytes"]
    tensors = {}
    for name, shape in record["moved"].items():
        values, moved = np.split(moved, [math.prod(shape)])
        tensors[name] = values.reshape(shape), gguf.GGMLQuantizationType.F32
    for name, (kind, shape) in record["computed"].items():
        data, computed = np.split(computed, [math.prod(shape)])
        data = data.reshape(shape).copy()
        tensors[name] = data.view(np.float32) if kind == "F32" else data, gguf.GGMLQuantizationType[kind]
    return tensors


def write_gguf(path, case="llama", kind="F32", split=0, more_tensors=None, **overrides):
    """An override's key may start with {arch}, and a value of None leaves the key out."""
    record = converted()[case]
    keys = record["settings"] | vocabulary_keys({})
    architecture = keys.pop("general.architecture")
    keys |= {key.replace("{arch}", architecture): value for key, value in overrides.items()}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", architecture), split_max_tensors=split)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    more = {name: (data, gguf.GGMLQuantizationType.F32) for name, data in (more_tensors or {}).items()}
    for name, (data, stored) in (converted_tensors(case) | more).items():
        if stored.name == "F32" and data.ndim > 1 and data.shape[-1] % 32 == 0:
            stored = gguf.GGMLQuantizationType[kind]
            data = gguf.quantize(data, stored)
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_seeing_gguf(folder, case, kind="F32", added=None):
    """Writes model.gguf with the tokens of its images, and mmproj-model.gguf. Returns the first."""
    sight = CASES[case].sight
    keys = vocabulary_keys(added or dict.fromkeys(sight.tokens, gguf.TokenType.CONTROL))
    write_gguf(folder / "mmproj-model.gguf", f"{case}+mmproj")
    return write_gguf(folder / "model.gguf", case, kind, **keys)


def vocabulary_keys(added):
    """The small tokenizer's keys, with more pieces. `added` gives the type of each."""
    keys = gguf.Keys.Tokenizer
    made = tiny.tokenizer()
    pieces = [made.id_to_token(token) for token in range(made.get_vocab_size())]
    types = [gguf.TokenType.CONTROL if p in tiny.CONTROL_TOKENS else gguf.TokenType.NORMAL for p in pieces]
    pieces += added
    types += added.values()
    padding = [f"[PAD{token}]" for token in range(len(pieces), tiny.VOCAB_SIZE)]
    return {
        keys.MODEL: "gpt2",
        keys.PRE: "gpt-2",
        keys.LIST: pieces + padding,
        keys.TOKEN_TYPE: [int(each) for each in types + [gguf.TokenType.UNUSED] * len(padding)],
        keys.MERGES: [" ".join(pair) for pair in tiny.MERGES],
        keys.BOS_ID: 0,
        keys.EOS_ID: 2,
        keys.CHAT_TEMPLATE: tiny.CHATML,
    }
