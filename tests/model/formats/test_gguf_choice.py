"""Which GGUF of a folder or a repository is the model."""

import pytest

from octavo.model.errors import ModelError
from octavo.model.formats.gguf.choice import choose
from octavo.model.loader import load_model
from tests.support import tiny
from tests.support.gguf_files import write_gguf

COMPANIONS = [
    "imatrix.gguf",
    "m.imatrix.gguf",
    "imatrix_unsloth.gguf",
    "mtp-m-Q4_K_M.gguf",
    "eagle3-m-Q8_0.gguf",
    "mmproj-F16.gguf",
    "m.mmproj-Q8_0.gguf",
    "._m-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "chosen", "others"),
    [
        ("", "m", []),
        ("", "m-Q4_K_M", ["m-Q4_K_S", "m-Q8_0"]),
        ("", "m-q8_0", ["m-f16", "m-q2_k", "MTP/m-Q4_K_M"]),
        ("", "m.Q5_K_M", ["m.Q3_K_M", "m.Q8_0"]),
        ("", "m-F16-Q4_0", ["m-F16"]),
        ("", "m-Q3_K_L", ["m-Q2_K", "m-IQ1_S"]),
        ("", "m-Q8_0", ["m-Q4_0_4_4"]),  # repacked for ARM, in a type that llama.cpp has dropped
        ("", "m-Q4_K_M-imatrix", ["m-Q8_0-imatrix"]),
        ("", "m-MTP-Q4_K_M", ["m-Q8_0"]),
        ("latest", "m-Q4_K_M", ["m-Q8_0"]),
        ("q8_0", "m-Q8_0", ["m-Q4_K_M"]),
        ("F16", "m-F16", ["m-BF16"]),
        ("Q6_K", "m-Q6_K-imat", ["m-Q6_K_L-imat"]),
        ("m.gguf", "m", ["old/m", "big-m"]),
        ("small", "small/m", ["large/m"]),
    ],
)
def test_the_choice_among_names(tag, chosen, others):
    files = [f"{name}.gguf" for name in (chosen, *others)]
    assert choose("a/m", tag, files + COMPANIONS) == [f"{chosen}.gguf"]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["1b-Q8_0.gguf", "3b-Q8_0.gguf"]),
        ("", ["one.gguf", "two.gguf"]),
        (
            "Q4_K_M",
            ["m-Q8_0.gguf"],
        ),  # a type that was asked for is never replaced, nor taken for a draft head
    ],
)
def test_no_guess_is_made(tag, files):
    with pytest.raises(ModelError, match=f"pick one of {', '.join(files)}$"):
        choose("a/m", tag, files + COMPANIONS)


def test_a_folder_runs_its_one_gguf(tmp_path):
    gguf = write_gguf(tiny.write_model(tmp_path) / "m-Q8_0.gguf", kind="Q8_0")
    for name in COMPANIONS:
        (tmp_path / name).write_bytes(b"GGUF")
    assert load_model(str(tmp_path)).checkpoint.source == tmp_path  # the safetensors
    (tmp_path / "model.safetensors").unlink()
    assert load_model(str(tmp_path)).checkpoint.source == gguf
    (tmp_path / "config.json").unlink()
    assert load_model(str(tmp_path)).checkpoint.source == gguf
    (tmp_path / "m-F16.gguf").touch()
    with pytest.raises(ModelError, match=r"name one of them instead: m-F16\.gguf, m-Q8_0\.gguf$"):
        load_model(str(tmp_path))
