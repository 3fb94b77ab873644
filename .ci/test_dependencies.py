"""The versions that pyproject.toml declares are true. `make lowest` runs this, on the lowest of them."""

import json
import pkgutil
import tomllib
from importlib import import_module, metadata
from pathlib import Path

import httpx
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import octavo
from tests.released import RELEASES
from tests.released.running import output, serving
from tests.released.survey.probes import NO_REASONING

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [each for each in map(Requirement, PROJECT["dependencies"]) if each.marker is None]
EXTRAS = {"mpi4py", "wgpu"}


def test_each_dependency_is_at_its_lower_bound():
    """A bound fails here if another package forces a later version, since nobody could then install it."""
    installed = {each.name: Version(metadata.version(each.name)) for each in REQUIREMENTS}
    assert installed == {
        each.name: Version(bound.version)
        for each in REQUIREMENTS
        for bound in each.specifier
        if bound.operator == ">="
    }


def test_the_images_pins_are_within_the_bounds():
    lines = (ROOT / "deploy/constraints.txt").read_text().splitlines()
    pins = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    assert [each for each in REQUIREMENTS if pins[canonicalize_name(each.name)] not in each.specifier] == []


def test_every_module_imports():
    for module in pkgutil.walk_packages(octavo.__path__, "octavo."):
        try:
            if module.name != "octavo.__main__":
                import_module(module.name)
        except ModuleNotFoundError as error:
            assert error.name in EXTRAS


def test_a_quantized_model_streams_a_chat_with_a_schema(tmp_path):
    output("quantize", RELEASES[-1] / "models/yarn.gguf", tmp_path / "model.gguf", "--type=q4_0")
    schema = {"type": "object", "properties": {"is_folded": {"type": "boolean"}}, "required": ["is_folded"]}
    body = {
        "messages": [{"role": "user", "content": "Is an octavo folded?"}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "temperature": 0,
        "stream": True,
        **NO_REASONING,
    }
    with serving(tmp_path / "model.gguf", "--threads=1", log=tmp_path / "log") as (process, url):
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=120)
        process.terminate()
        assert process.wait(60) == 0
    *chunks, done = [line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: ")]
    content = "".join(json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert json.loads(content) in ({"is_folded": True}, {"is_folded": False})
    assert done == "[DONE]"
