"""The examples run as written, and the reference leaves nothing out."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from typer.main import get_command

import octavo
from octavo.server.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
COMMANDS = get_command(app).commands


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_readmes_examples(smollm, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    *_, curl = examples("README.md", "sh")
    reply = subprocess.check_output(curl.replace("http://127.0.0.1:8000", smollm.url), shell=True)
    assert json.loads(reply)["usage"]["completion_tokens"] > 0
    client, library = examples("README.md", "python")
    exec(client.replace("http://127.0.0.1:8000", smollm.url), names := {})
    assert names["chunk"].choices[0].finish_reason and capsys.readouterr().out
    exec(library, {})
    assert "Paris" in capsys.readouterr().out


def test_the_python_pages_examples(capsys):
    library, program = examples("docs/python.md", "python")
    exec(library, names := {})
    assert "Paris" in capsys.readouterr().out
    assert (names["vectors"] @ names["vectors"][0]).argsort().tolist() == [2, 1, 0]
    exec(program, names := {})
    assert TestClient(names["app"]).get("/llm/v1/models").status_code == 401
    names["app"].routes[-1].app.close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for block in examples(page, "sh"):
        for line in re.findall(r"(?:^|\| )octavo ([^#<\n]*)", block, re.MULTILINE):
            name, *arguments = shlex.split(line)
            COMMANDS[name].make_context(name, arguments)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_flag_and_public_name_is_documented():
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text() for page in PAGES)))
    flags = {flag for each in COMMANDS.values() for option in each.params for flag in option.opts}
    assert {flag for flag in flags if flag.startswith("--")} | set(octavo.__all__) <= words | {"__version__"}
