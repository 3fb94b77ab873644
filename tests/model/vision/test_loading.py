"""How a model's vision tower is found, and what becomes of one that cannot be used."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo.model.errors import ModelError
from octavo.model.formats.gguf.choice import mmproj_for
from octavo.model.hub import parse_name
from octavo.model.hub.inventory import entries
from octavo.model.hub.removal import plan_removal
from octavo.model.loader import load_model
from octavo.model.plan.passes.fingerprint import sampled_fingerprint
from octavo.server.cli.commands.quantize import quantize
from tests.support import tiny
from tests.support.gguf_files import converted_tensors, write_gguf, write_seeing_gguf
from tests.support.mock_hub import mock_hub

NAME = "owner/model"


def load(path, **options):
    return load_model(str(path), vision=True, **options)


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("a-Q4_K_M.gguf", "a-Q8_0.gguf mmproj-F32.gguf mmproj-BF16.gguf mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("a-UD-Q4_K_XL.gguf", "a-Q8_0.gguf mmproj-model-f16.gguf", "mmproj-model-f16.gguf"),
        (
            "a-2B-Q4_0.gguf",
            "a-9B-Q4_0.gguf mmproj-a-9B-f16.gguf mmproj-a-2B-Q8_0.gguf",
            "mmproj-a-2B-Q8_0.gguf",
        ),
        ("a.Q4_0.gguf", "b.Q4_0.gguf a.mmproj-f16.gguf", "a.mmproj-f16.gguf"),
        ("Q8_0/a-Q8_0-00001-of-00002.gguf", "a-Q4_0.gguf mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("a-Q4_0.gguf", "b-Q4_0.gguf mmproj-F16.gguf mmproj-b-f16.gguf", None),  # nothing says whose
        ("a-Q4_0.gguf", "._mmproj-F16.gguf other/mmproj-F16.gguf", None),
    ],
)
def test_the_mmproj_is_chosen_by_its_name(model, others, expected):
    assert mmproj_for(model, [model, *others.split()]) == expected


def test_a_gguf_with_no_mmproj_says_how_to_name_one(tmp_path):
    path = write_seeing_gguf(tmp_path, "idefics3")
    elsewhere = (tmp_path / "mmproj-model.gguf").rename(tmp_path / "tower")
    model = load(path)
    assert model.vision is None and "--mmproj" in model.why_no_vision
    assert load(path, mmproj=str(elsewhere)).vision.max_tokens == 40


@pytest.mark.parametrize(
    ("tower", "keys", "cause"),
    [
        ("qwen3_vl+mmproj", {}, "another model's vision tower"),
        ("idefics3+mmproj", {"clip.vision.projection_dim": 64}, "another model's vision tower"),
        ("idefics3+mmproj", {"clip.projector_type": "pixtral"}, "unsupported vision tower pixtral"),
        ("idefics3+mmproj", {"clip.vision.block_count": 1}, "has no use for v.blk.1"),
        ("idefics3+mmproj", {"clip.vision.image_size": 18}, "v.position_embd.weight has shape"),
        ("idefics3+mmproj", {"clip.vision.image_std": [1.0, 0.0, 1.0]}, "image_std must be"),
        ("idefics3", {}, "no mmproj file"),
    ],
)
def test_a_wrong_mmproj_is_an_error_if_it_was_named_and_else_a_note(tmp_path, tower, keys, cause):
    path = write_seeing_gguf(tmp_path, "idefics3")
    wrong = write_gguf(tmp_path / "mmproj-model.gguf", tower, **keys)
    with pytest.raises(ModelError, match=cause):
        load(path, mmproj=str(wrong))
    model = load(path)
    assert model.vision is None and cause in model.why_no_vision and cause in model.checkpoint.notes[-1]
    assert sampled_fingerprint(model.plan) == sampled_fingerprint(load_model(str(path)).plan)


def test_a_tower_is_not_used_with_a_tokenizer_that_lacks_its_tokens(tmp_path):
    write_seeing_gguf(tmp_path, "idefics3")
    assert "no control token <image>" in load(write_gguf(tmp_path / "model.gguf", "llama")).why_no_vision


def test_gemma_3_needs_no_soft_token_in_its_vocabulary(tmp_path):
    """Converters cut it off, and may leave the others as ordinary tokens, which a user could then spell."""
    added = {"<pad>": gguf.TokenType.CONTROL}
    added |= dict.fromkeys(("<start_of_image>", "<end_of_image>"), gguf.TokenType.USER_DEFINED)
    model = load(write_seeing_gguf(tmp_path, "gemma3-vision", added=added))
    assert model.tokenizer.encode(model.vision.layout(9, 9).text)[2:-2] == [267, *[266] * 25, 268]
    assert 267 not in model.tokenizer.encode_fragment("<start_of_image>")


def test_an_old_mmproj_has_the_matrices_of_its_mlps_the_other_way_round(tmp_path):
    path = write_seeing_gguf(tmp_path, "idefics3")
    expected = sampled_fingerprint(load(path).vision.plan)
    tensors = {name: data for name, (data, _) in converted_tensors("idefics3+mmproj").items()}
    swapped = {name.replace("ffn_up", "ffn_down"): tensors[name] for name in tensors if "ffn_up" in name}
    swapped |= {name.replace("ffn_down", "ffn_up"): tensors[name] for name in tensors if "ffn_down" in name}
    write_gguf(tmp_path / "mmproj-model.gguf", "idefics3+mmproj", more_tensors=swapped)
    assert sampled_fingerprint(load(path).vision.plan) == expected


def test_the_notes_name_only_the_parts_that_are_left_out(tmp_path):
    path = tiny.write_model(tmp_path, "qwen3_5-vision") / "model.safetensors"
    assert load(tmp_path).checkpoint.notes == []
    save_file(load_file(path) | {"mtp.fc.weight": np.zeros(3, np.float32)}, path)
    assert load(tmp_path).checkpoint.notes == ["Its draft head is not loaded."]
    assert "vision tower and draft head are not loaded" in load_model(str(tmp_path)).checkpoint.notes[0]


def test_the_processors_settings_may_be_in_processor_config(tmp_path):
    tiny.write_model(tmp_path, "idefics3")
    settings = {"do_image_splitting": False, "do_normalize": False, "resample": 2}
    tiny.write_json(tmp_path / "processor_config.json", {"image_processor": settings})
    vision = load(tmp_path).vision
    assert vision.layout(640, 480).grids == ((2, 2),)
    assert vision.pixels[2:] == (2, (0, 0, 0), (1, 1, 1))


def test_a_shorter_context_keeps_the_plan_for_images(tmp_path):
    model = load(tiny.write_model(tmp_path, "qwen3_vl"))
    assert sampled_fingerprint(model.limited_to(100).plan) == sampled_fingerprint(model.plan)


def test_a_limit_on_tokens_may_be_raised_as_far_as_the_tower_goes(tmp_path):
    assert load(tiny.write_model(tmp_path / "a", "qwen3_vl"), image_max_tokens=500).vision.max_tokens == 500
    model = load(tiny.write_model(tmp_path / "b", "gemma4-vision"), image_max_tokens=140)
    assert "knows 210 positions" in model.why_no_vision


def test_a_repositorys_mmproj_is_fetched_only_for_vision_and_then_serves_offline(tmp_path):
    remote = tmp_path / "remote"
    (remote / "Q8_0").mkdir(parents=True)
    write_seeing_gguf(remote, "idefics3").rename(remote / "Q8_0/model-Q8_0.gguf")
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish(NAME, remote)
        load_model(NAME)
        assert not list(hub.folder(NAME).rglob("mmproj*"))
        assert load(NAME).vision is not None
        with hub.offline():
            assert load(NAME).vision is not None


def test_a_repositorys_image_processor_is_fetched(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish(NAME, tiny.write_model(tmp_path / "remote", "idefics3"))
        assert load(NAME).vision.pixels.std == (0.25, 0.5, 0.375)


def test_a_cached_mmproj_is_listed_with_its_models_and_goes_with_the_last(tmp_path):
    remote = tmp_path / "remote"
    remote.mkdir()
    for kind in ("Q8_0", "Q4_0"):
        write_seeing_gguf(remote, "idefics3", kind).rename(remote / f"model-{kind}.gguf")
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish(NAME, remote)
        assert load(f"{NAME}:Q8_0").vision and load(f"{NAME}:Q4_0").vision
        assert [entry.name for entry in entries()] == [f"{NAME}:model-Q4_0.gguf", f"{NAME}:model-Q8_0.gguf"]
        plan_removal(parse_name(f"{NAME}:Q8_0")).carry_out()
        assert load(f"{NAME}:Q4_0", downloads=False).vision
        plan_removal(parse_name(f"{NAME}:Q4_0")).carry_out()
        assert entries() == []


def test_octavo_quantize_writes_the_tower_or_says_that_it_is_left_out(tmp_path, capsys):
    source = str(tiny.write_model(tmp_path / "source", "idefics3"))
    quantize(source, tmp_path / "text.gguf", no_vision=True)
    assert "Its vision tower is not loaded" in "".join(capsys.readouterr())
    quantize(source, tmp_path / "both.gguf")
    assert "mmproj-both.gguf" in capsys.readouterr().out
    assert load(tmp_path / "both.gguf").vision is not None
