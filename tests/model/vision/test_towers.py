"""Small random models that see, against transformers and llama.cpp's converter."""

import json
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend
from octavo.model.backends.cpu.runtime import slices
from octavo.model.backends.tower import Tower
from octavo.model.families.towers import TOWERS, build_vision
from octavo.model.formats.gguf.export import export
from octavo.model.loader import load_model
from octavo.model.plan.ops import Linear
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Q8_0
from tests.golden.cases import CASES
from tests.support import pictures, tiny
from tests.support.backends import INSTRUCTION_SETS, GuardedMemory, log_softmax
from tests.support.gguf_files import converted, converted_tensors, settings_of, write_seeing_gguf

SEEING = [name for name, case in CASES.items() if case.sight]
DATA = tiny.GOLDEN / "data" / "vision"
LOGPROB_ERROR = 1e-4


def load(path, case, quantization="none", **options):
    limit = CASES[case].sight.max_tokens
    return load_model(str(path), quantization, kv_type="f32", vision=True, image_max_tokens=limit, **options)


def prompt(model, case):
    return pictures.expanded(model, pictures.text_around(CASES[case].sight.in_template), pictures.pair())


def chunk_ends(model, tiles):
    """One chunk ends before an image, one in the last text, and one inside an image if it may."""
    first, last = tiles[0][0], tiles[-1][0]
    return [first.start, first.stop if model.vision.two_sided else first.start + 3, last.stop + 4]


def logprob_error(model, case, backend="numpy"):
    ids, tiles = prompt(model, case)
    with np.load(DATA / "seen.npz") as seen:
        assert ids == seen[f"{case}.ids"].tolist()
        expected = seen[f"{case}.logprobs"]
    logits = pictures.prompt_logits(model, ids, tiles, backend, chunk_ends(model, tiles))
    return np.abs(pictures.sample(log_softmax(logits)) - expected).max()


def test_every_tower_has_a_case():
    towers = {
        tower for tower in TOWERS if any(CASES[case].model_type in TOWERS[tower].wrappers for case in SEEING)
    }
    assert towers == set(TOWERS)


@pytest.mark.parametrize("case", SEEING)
def test_two_images_and_text_match_transformers(tmp_path, case):
    assert logprob_error(load(tiny.write_model(tmp_path, case), case), case) < LOGPROB_ERROR


@pytest.mark.parametrize("case", SEEING)
def test_a_converted_gguf_and_the_mmproj_beside_it_match_transformers(tmp_path, case):
    assert logprob_error(load(write_seeing_gguf(tmp_path, case), case), case) < LOGPROB_ERROR


@pytest.mark.parametrize(
    "case",
    [
        "qwen3_vl",
        "gemma4-two-sided",
        *(
            pytest.param(case, marks=pytest.mark.slow)
            for case in (
                "idefics3",
                "qwen3_5-vision",
                "gemma3-vision",
                "gemma4-vision",
                "gemma4-unified-vision",
            )
        ),
    ],
)
def test_the_compiled_back_end_matches_transformers(tmp_path, case):
    assert logprob_error(load(tiny.write_model(tmp_path, case), case), case, "cpu") < LOGPROB_ERROR


@pytest.mark.parametrize("case", ["qwen3_vl", pytest.param("gemma3-vision", marks=pytest.mark.slow)])
def test_the_bits_depend_on_no_slice_chunk_or_thread(tmp_path, case, monkeypatch):
    model = load(tiny.write_model(tmp_path, case), case, "auto")
    ids, tiles = prompt(model, case)
    whole = pictures.prompt_logits(model, ids, tiles, "cpu", threads=1)
    monkeypatch.setattr(slices, "_SLICE_SECONDS", 1e-9)
    ends = sorted({*chunk_ends(model, tiles), len(ids) - 2, len(ids) - 1})
    assert np.array_equal(pictures.prompt_logits(model, ids, tiles, "cpu", ends, threads=3, seconds=0), whole)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_vl", "gemma4-vision"])
def test_the_largest_tile_stays_within_its_buffers(tmp_path, case):
    model = load(tiny.write_model(tmp_path, case), case)
    vision = model.vision
    size = vision.pixels.token_size
    tile = np.asarray(pictures.noise(vision.max_tokens * size, size))
    memory = GuardedMemory()
    backend = CpuBackend(vision.plan, vision.capacity, 2, INSTRUCTION_SETS[-1], memory)
    with closing(Tower(vision, backend)) as tower:
        tower.begin(tile)
        assert np.isfinite(tower.advance(np.inf)).all()
    assert memory.intact()


def test_a_tile_can_be_abandoned_in_the_middle_of_a_phase(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "_SLICE_SECONDS", 1e-9)
    model = load(tiny.write_model(tmp_path, "idefics3"), "idefics3")
    vision = model.vision
    _, tiles = prompt(model, "idefics3")
    backend = CpuBackend(vision.plan, vision.capacity, 1)
    with closing(Tower(vision, backend)) as tower:
        (expected,) = pictures.with_rows(tower, tiles[:1])
        tower.begin(tiles[1][1])
        # More slices than there are phases, so phases are cut too.
        assert all(tower.advance(0) is None for _ in range(len(vision.plan.ops)))
        (actual,) = pictures.with_rows(tower, tiles[:1])
    assert np.array_equal(actual.rows, expected.rows)


def test_a_chunk_may_not_end_inside_a_two_sided_image(tmp_path):
    model = load(tiny.write_model(tmp_path, "gemma3-vision"), "gemma3-vision")
    ids, tiles = prompt(model, "gemma3-vision")
    with pytest.raises(ValueError, match="ends inside a two-sided image"):
        pictures.prompt_logits(model, ids, tiles, ends=[tiles[0][0].stop - 1])


@pytest.mark.parametrize(("case", "two_sided"), [("gemma4-vision", False), ("gemma4-two-sided", True)])
def test_a_model_says_whether_its_images_are_two_sided(tmp_path, case, two_sided):
    assert load(tiny.write_model(tmp_path, case), case).vision.two_sided is two_sided


def test_a_float_mmproj_is_quantized_if_its_text_model_is(tmp_path):
    def types(kind, quantization):
        model = load(write_seeing_gguf(tmp_path, "idefics3", kind), "idefics3", quantization)
        linears = [op for op in model.vision.plan.ops if isinstance(op, Linear) and not op.sensitive]
        return {op.weight.type.name for op in linears}

    assert types("Q4_0", "auto") == {"Q8_0"}  # even the matrix whose 40 columns are not whole blocks
    assert types("Q4_0", "none") == types("F16", "auto") == {"F32"}


@pytest.mark.parametrize(
    "case", ["idefics3", "qwen3_vl", "gemma3-vision", "gemma4-vision", "gemma4-unified-vision"]
)
def test_an_exported_mmproj_is_what_the_converter_of_llama_cpp_writes(tmp_path, case):
    model = load(tiny.write_model(tmp_path / "source", case), case)
    _, path = export(model, tmp_path / "out.gguf", lambda *_: None)
    reader = gguf.GGUFReader(path)
    expected = {name: each for name, each in converted_tensors(f"{case}+mmproj").items() if ".a." not in name}
    assert {tensor.name for tensor in reader.tensors} == set(expected)
    for tensor in reader.tensors:
        np.testing.assert_array_equal(tensor.data, gguf.dequantize(*expected[tensor.name]), tensor.name)
    settings = settings_of(reader)
    for key, value in converted()[f"{case}+mmproj"]["settings"].items():
        # The converter gives Qwen's tower the text model's epsilon, which transformers does not use there.
        if "audio" not in key and not (case == "qwen3_vl" and key.endswith("epsilon")):
            key = key.replace("vision.projector_type", "projector_type")  # llama.cpp reads either
            assert settings[key] == pytest.approx(value), key


@pytest.mark.parametrize("case", ["qwen3_vl", "gemma3-vision"])
def test_a_quantized_export_keeps_its_tower(tmp_path, case):
    model = load(tiny.write_model(tmp_path / "source", case), case, "q4_0")
    paths = export(model, tmp_path / "out.gguf", lambda *_: None)
    assert [path.name for path in paths] == ["out.gguf", "mmproj-out.gguf"]
    assert Q8_0.name in {tensor.tensor_type.name for tensor in gguf.GGUFReader(paths[1]).tensors}
    expected, actual = (
        pictures.prompt_logits(each, *prompt(each, case)) for each in (model, load(paths[0], case, "auto"))
    )
    assert np.abs(actual - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "case", "settings"),
    [
        ("smolvlm", "idefics3", {"image_size": 512, "patch_size": 16, "merge_size": 4, "longest_edge": 2048}),
        ("qwen", "qwen3_vl", {"patch_size": 16, "image_size": 80, "min_pixels": None, "max_pixels": None}),
        ("gemma4", "gemma4-vision", {"patch_size": 16, "max_soft_tokens": 280}),
    ],
)
def test_images_get_the_sizes_that_the_published_processors_give(tmp_path, name, case, settings):
    vision = with_settings(load(tiny.write_model(tmp_path, case), case).vision, settings)
    expected = json.loads((DATA / "layouts.json").read_text())[name]
    assert [list(map(list, vision.layout(*size).sizes)) for size in pictures.SIZES] == expected
    for size in [*pictures.SIZES, (50_000, 1), (1, 50_000)]:
        for limit in (64, 70, 200, 1000):
            layout = vision.layout(*size, limit)
            assert 0 < layout.tokens == layout.text.count(vision.token) <= limit


def with_settings(vision, settings):
    """Builds a small tower again for patches and positions of the published size. It cannot be run."""
    tower = vision.checkpoint
    config = tower.config.updated(settings)
    width = config.size("hidden_size")
    kernel = (width, 3, 16, 16)
    shapes = {
        "v.patch_embd.weight": kernel,
        "v.patch_embd.weight.1": kernel,
        "mm.model.fc.weight": (96, 16 * width),
    }
    positions = {"idefics3": (1024, width), "gemma4v": (2, 840, width)}.get(config.text("projector"))
    shapes |= {"v.position_embd.weight": positions} if positions else {}
    tensors = {
        name: Tensor.from_array(name, np.zeros(shapes[name], np.float32)) if name in shapes else tensor
        for name, tensor in tower.tensors.items()
    }
    return build_vision(replace(tower, config=config, tensors=tensors), None)
